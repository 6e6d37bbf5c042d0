"""Drafts by copying what followed the last occurrence of the text's ending, in the request's own prompt and output."""

from recipec import ops
from recipec.compiler.drafters.base import draft_from_history
from recipec.compiler.graph import Graph
from recipec.compiler.rows import Spans
from recipec.schema import records
from recipec.schema.buffers import Buffer

SHORTEST_MATCH = 2  # tokens
LONGEST_MATCH = 16  # past this, the more recent of two matches wins


class CopyDrafter:
    def draft(self, graph: Graph, spans: Spans, drafts: int) -> None:
        if drafts:
            draft_from_history(graph, spans, own_match=_match(graph))
            graph.emit(ops.drafting.copy_drafts, match=_match(graph), spans=spans.table, text=graph[records.TEXT])

    def absorb(self, graph: Graph, spans: Spans) -> None:
        # Searching now, not when drafting, lets the completion tell the controller what the next round will find.
        graph.emit(
            ops.drafting.find_match,
            spans=spans.table,
            request=graph[records.REQUEST],
            text=graph[records.TEXT],
            match=_match(graph),
            completions=graph[records.COMPLETIONS],
            shortest=SHORTEST_MATCH,
            longest=LONGEST_MATCH,
        )


def _match(graph: Graph) -> Buffer:
    return graph.slot_state("drafter.match", (2,), "int32")  # distance, length
