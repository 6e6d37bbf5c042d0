"""What the round asks of a drafter."""

from typing import Protocol

from recipec.compiler.graph import Graph
from recipec.compiler.rows import Rows
from recipec.compiler.sampler import Distributions
from recipec.schema.buffers import Buffer


class Drafter(Protocol):
    def read_prompt(self, graph: Graph, rows: Rows) -> None:
        """Takes a prefill chunk into the drafter's state."""

    def draft(self, graph: Graph, spans: Buffer, drafts: int) -> Distributions | None:
        """Writes up to `drafts` tokens into each lane's text, and shrinks the span of a lane that gets fewer.

        Returns the distributions that they were really drawn from, or None if they were certain. How many a lane
        gets must not depend on the drafts themselves: that would bias rejection sampling.
        """

    def absorb(self, graph: Graph, spans: Buffer) -> None:
        """Brings the drafter's state in line with what a prefill or a round has just committed."""
