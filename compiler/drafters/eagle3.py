"""Drafts with EAGLE-3, a small decoder that steps on its own output, starting from the target's taps.

As in an MTP layer, a row pairs the token at its position with the feature of the position before, and is cached at its
token's position. So a page never depends on what follows it.
"""

from dataclasses import dataclass

from recipec import ops
from recipec.compiler import sampler
from recipec.compiler.blocks import Blocks, rings
from recipec.compiler.blocks.streams import join
from recipec.compiler.drafters.base import Verified, draft_from_history
from recipec.compiler.drafters.standalone import Attachment, side_by_side, widened
from recipec.compiler.graph import Graph
from recipec.compiler.models import decoder
from recipec.compiler.models.config import DecoderConfig
from recipec.compiler.models.layers import TokenMixers
from recipec.compiler.models.standalone_config import Eagle3Shape
from recipec.compiler.rows import Spans, gather_rows, pack_rows
from recipec.compiler.sampler import Distributions
from recipec.schema import records
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class Eagle3Drafter:
    config: DecoderConfig
    shape: Eagle3Shape
    attachment: Attachment

    def draft(self, graph: Graph, spans: Spans, drafts: int) -> Distributions | None:
        if not drafts:
            return None
        draft_from_history(graph, spans)  # the layers consume those drafts like their own, and carry on from them
        q = Distributions.allocate(graph, "drafter", cells=drafts * spans.table.shape[0])
        net = Blocks(graph, pack_rows(graph, spans, "draft"), "drafter")
        fed = rings.recall(net, self._ring(graph))
        for step in range(drafts):
            if step:
                earlier, net = net.rows, Blocks(graph, pack_rows(graph, spans, "draft", step), "drafter")
                fed = gather_rows(graph, fed, earlier, net.rows, back=1)
            x = self._layers(net, fed)
            normed = net.rms_norm(x, "norm", self.config.norm_eps)
            fed = normed if self.shape.norm_output else x
            sampler.filter_logits(graph, net.rows, widened(net, self.attachment.logits(net, normed)), into=q)
            sampler.draw_drafts(graph, net.rows, q)
        return q

    def absorb(self, graph: Graph, spans: Spans, verified: Verified | None) -> None:
        """Replaces the drafted rows with those of the true features. Only the ops that lead to a cache are kept."""
        if verified:
            net = Blocks(graph, verified.rows, "drafter")
            self._layers(net, self._previous(net, self._features(net)))

    def _features(self, net: Blocks) -> Buffer:
        taps, eps = self.attachment.taps(net), self.config.norm_eps
        if self.shape.fc_norm:
            taps = [net.rms_norm(tap, f"tap_norms.{index}", eps) for index, tap in enumerate(taps)]
        joined = side_by_side(net, taps)
        return net.linear(net.rms_norm(joined, "taps_norm", eps) if self.shape.norm_before_fc else joined, "fc")

    def _previous(self, net: Blocks, features: Buffer) -> Buffer:
        """A request that starts from shared pages has nothing in its ring, so each page keeps its last feature too."""
        graph, rows = net.graph, net.rows
        ends = graph.paged_state("drafter.page_end", (self.config.hidden,))
        paging = {"ends": ends, "rows": rows.table, "count": rows.count, "page_table": graph[records.PAGE_TABLE]}
        graph.emit(ops.standalone.keep_page_ends, x=features, **paging)
        previous = rings.previous_rows(net, features, self._ring(graph))
        graph.emit(ops.standalone.recall_page_ends, x=previous, **paging)
        return previous

    def _layers(self, net: Blocks, fed: Buffer) -> Buffer:
        config, first, eps = self.config, net.within("layers.0"), self.config.norm_eps
        mixers = TokenMixers(net, config, config.layers, shift=1)
        token = first.rms_norm(self.attachment.embed(net), "attention_norm", eps)
        normed = first.rms_norm(fed, "feature_norm", eps)
        mixed = mixers(first, config.layers[0], join(first, token, normed))
        x = first.add(normed if self.shape.norm_before_residual else fed, mixed)
        x = decoder.add_feed_forward(first, config, config.layers[0], x)
        for index, layer in enumerate(config.layers[1:], 1):
            x = decoder.run_layer(net.within(f"layers.{index}"), config, layer, mixers, x)
        return x

    def _ring(self, graph: Graph) -> rings.Ring:
        return rings.ring(graph, "drafter.features", layers=1, history=1, columns=self.config.hidden)
