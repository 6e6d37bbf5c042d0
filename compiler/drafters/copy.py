"""Drafts by copying what followed the last occurrence of the text's ending, in the request's own prompt and output."""

from recipec import ops
from recipec.compiler.graph import Graph
from recipec.compiler.rows import Rows
from recipec.schema import records
from recipec.schema.buffers import Buffer

SHORTEST_MATCH = 2  # tokens
LONGEST_MATCH = 16  # past this, the more recent of two matches wins


class CopyDrafter:
    def read_prompt(self, graph: Graph, rows: Rows) -> None:
        """The slot's text is all the state there is."""

    def draft(self, graph: Graph, spans: Buffer, drafts: int) -> None:
        if drafts:
            graph.emit(ops.drafting.copy_drafts, match=_match(graph), spans=spans, text=graph[records.TEXT])

    def absorb(self, graph: Graph, spans: Buffer) -> None:
        # Searching now, not when drafting, lets the completion tell the controller what the next round will find.
        graph.emit(
            ops.drafting.find_match,
            spans=spans,
            request=graph[records.REQUEST],
            text=graph[records.TEXT],
            match=_match(graph),
            completions=graph[records.COMPLETIONS],
            shortest=SHORTEST_MATCH,
            longest=LONGEST_MATCH,
        )


def _match(graph: Graph) -> Buffer:
    return graph.slot_state("drafter.match", (1,), "int32")
