"""The two halves of a layer, as every family has them. What joins them to the residual is the family's own."""

from collections.abc import Sequence

from recipec.compiler.blocks import Blocks
from recipec.compiler.blocks.attention import attention, rope_angles
from recipec.compiler.blocks.experts import mixture
from recipec.compiler.blocks.ranks import gathered_logits, summed, summed_linear
from recipec.compiler.blocks.recurrence import DeltaLayers
from recipec.compiler.blocks.selection import Selection, Selector
from recipec.compiler.models.config import DecoderConfig, Layer
from recipec.schema.buffers import Buffer


class TokenMixers:
    """Those of one forward pass, which share angles and state. Call it for each of `layers` in order.

    `shift` is how far a row's position lies past the one that the layers go by. With `reused`, sparse attention keeps
    an earlier pass's selection.
    """

    def __init__(
        self,
        net: Blocks,
        config: DecoderConfig,
        layers: Sequence[Layer],
        shift: int = 0,
        reused: Selection | None = None,
    ) -> None:
        self._config, self._shift, self.selection = config, shift, reused
        self._angles, self._selector = rope_angles(net, "rope_frequencies", shift), None
        recurrent, eps = sum(layer.delta for layer in layers), config.norm_eps
        if config.delta and recurrent:
            self._delta = DeltaLayers(net, config.delta, recurrent, eps, config.full_checkpoints)
        if config.selector and not reused:
            self._selector = Selector(net, config.selector, len(layers) - recurrent, "rope_frequencies", eps, shift)

    def __call__(self, net: Blocks, layer: Layer, x: Buffer) -> Buffer:
        if layer.delta:
            return summed_linear(net, self._delta(net, net.linear(x, "in")), "out")
        projected, shape, eps = net.linear(x, "qkv"), self._config.attention, self._config.norm_eps
        if self._selector:
            self.selection = self._selector(net, projected, self._angles)
        mixed = attention(net, projected, self._angles, shape, eps, shift=self._shift, selection=self.selection)
        return summed_linear(net, mixed, "o")


def feed_forward(net: Blocks, config: DecoderConfig, layer: Layer, x: Buffer) -> Buffer:
    if config.experts and layer.experts:
        return summed(net, mixture(net, x, config.experts))
    return summed_linear(net, net.swiglu(net.linear(x, "gate_up")), "down")


def logits(net: Blocks, config: DecoderConfig, x: Buffer, result: str | None = None) -> Buffer:
    return gathered_logits(net, x, "embedding" if config.tied else "head", config.vocabulary, result)
