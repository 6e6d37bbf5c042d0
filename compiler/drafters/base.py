"""What the round asks of a drafter, and the block that drafters share."""

from typing import Protocol

from recipec import ops
from recipec.compiler.graph import Graph
from recipec.compiler.rows import Spans
from recipec.compiler.sampler import Distributions
from recipec.schema import records
from recipec.schema.buffers import Buffer


class Drafter(Protocol):
    def draft(self, graph: Graph, spans: Spans, drafts: int) -> Distributions | None:
        """Takes the known inputs into its state, then writes up to `drafts` tokens into each lane's text.

        It shrinks the span of a lane that gets fewer, and how many that is must not depend on the drafts themselves:
        that would bias rejection sampling. Returns the distributions that they were really drawn from, or None if
        they were certain. In prefill and at width 1, `drafts` is 0.
        """

    def absorb(self, graph: Graph, spans: Spans) -> None:
        """Brings its state in line with what has just been committed."""


def draft_from_history(graph: Graph, spans: Spans, own_match: Buffer | None = None) -> None:
    """Starts each lane's drafts with what the host found in shared history, if anything."""
    graph.emit(
        ops.drafting.history_drafts,
        orders=graph[records.ORDERS],
        spans=spans.table,
        text=graph[records.TEXT],
        match=own_match,
    )
