"""Drafts with a smaller model that has the target's vocabulary, under the request's own sampling policy."""

from dataclasses import dataclass

from recipec import ops
from recipec.compiler import sampler
from recipec.compiler.graph import Graph
from recipec.compiler.network import Network
from recipec.compiler.rows import Rows, gather_rows, pack_rows
from recipec.compiler.sampler import Distributions
from recipec.schema import records
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class ModelDrafter:
    network: Network

    def read_prompt(self, graph: Graph, rows: Rows) -> None:
        self.network.body(graph, rows)

    def draft(self, graph: Graph, spans: Buffer, drafts: int) -> Distributions | None:
        # The pending token, and before it the last round's last draft if that was accepted.
        unabsorbed = pack_rows(graph, spans, "unabsorbed", width=2)
        x = self.network.body(graph, unabsorbed)
        if not drafts:
            return None
        q = Distributions.allocate(graph, "drafter", cells=drafts * spans.shape[0])
        for step in range(drafts):
            rows = pack_rows(graph, spans, "draft", width=1, step=step)
            x = self.network.body(graph, rows) if step else gather_rows(graph, x, unabsorbed, rows)
            sampler.filter_logits(graph, rows, self.network.head(graph, rows, x), into=q)
            sampler.draw_drafts(graph, rows, q)
        return q

    def absorb(self, graph: Graph, spans: Buffer) -> None:
        graph.emit(
            ops.drafting.settle_drafter,
            spans=spans,
            request=graph[records.REQUEST],
            completions=graph[records.COMPLETIONS],
        )
