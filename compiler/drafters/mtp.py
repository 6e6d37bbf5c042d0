"""Drafts with the target's own multi-token prediction layer.

A row of that layer pairs the token at its position with the target's feedback from the position before. So it is
cached at its token's position, and a page never depends on what follows it. Position 0 has no pair.
"""

from dataclasses import dataclass

from recipec import ops
from recipec.compiler import sampler
from recipec.compiler.blocks import Blocks, rings
from recipec.compiler.drafters.base import SHORTEST_MATCH, Verified, draft_from_history, find_own_match, own_match
from recipec.compiler.graph import Graph
from recipec.compiler.network import Network
from recipec.compiler.rows import Spans, gather_rows, pack_rows
from recipec.compiler.sampler import Distributions
from recipec.compiler.spec import MtpSpec
from recipec.schema import records

REPLACING_MATCH = 8  # tokens; from this length on, copying what followed is taken to beat the layer


@dataclass(frozen=True)
class MtpDrafter:
    target: Network
    spec: MtpSpec

    def draft(self, graph: Graph, spans: Spans, drafts: int) -> Distributions | None:
        if not drafts:
            return None
        draft_from_history(graph, spans)  # the layer consumes those drafts like its own, and carries on from them
        if self.spec.copies:
            self._continue_copy(graph, spans, 0, REPLACING_MATCH)
        steps = min(drafts, self.spec.steps)
        q = Distributions.allocate(graph, "drafter", cells=drafts * spans.table.shape[0])
        rows = pack_rows(graph, spans, "draft")
        fed, reused = rings.recall(Blocks(graph, rows, "drafter"), self._feedback(graph)), None
        for step in range(steps):
            if step:
                earlier, rows = rows, pack_rows(graph, spans, "draft", step)
                fed = gather_rows(graph, fed, earlier, rows, back=1)
            fed, selection = self.target.mtp_body(graph, rows, fed, reused)
            if selection and self.spec.reuse_selection and not step:
                reused = selection.reused()
            sampler.filter_logits(graph, rows, self.target.mtp_head(graph, rows, fed), into=q)
            sampler.draw_drafts(graph, rows, q)
        if steps < drafts:
            self._continue_copy(graph, spans, steps, SHORTEST_MATCH)
        return q

    def absorb(self, graph: Graph, spans: Spans, verified: Verified | None) -> None:
        """Replaces the layer's guesses with the target's true feedback. Only the ops that write its caches are kept."""
        if verified:
            feedback = self.target.feedback(graph, verified.rows, verified.x)
            fed = rings.previous_rows(Blocks(graph, verified.rows, "drafter"), feedback, self._feedback(graph))
            self.target.mtp_body(graph, verified.rows, fed)
        if self.spec.copies:
            find_own_match(graph, spans)

    def _feedback(self, graph: Graph) -> rings.Ring:
        return rings.ring(graph, "drafter.feedback", layers=1, history=1, columns=self.target.feedback_width)

    def _continue_copy(self, graph: Graph, spans: Spans, learned: int, shortest: int) -> None:
        operands = {"match": own_match(graph), "spans": spans.table, "text": graph[records.TEXT]}
        graph.emit(ops.drafting.continue_copy, learned=learned, shortest=shortest, **operands)
