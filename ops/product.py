"""The matrix product, with everything that the fusion pass folds into it."""

import math

import torch

from recipec.ops import layers
from recipec.ops.registry import In, MaybeIn, MaybeOut, Out, op

SQUARE_GROUP = 16  # columns to one partial sum of squares; every tile's width is a multiple of it
_BANDS = 16  # of a weight's rows
_WIDEN_ELEMENTS = 1 << 20  # of a bfloat16 weight at a time, so that its float32 copy stays in the cache


@op
def linear(
    x: In,
    weight: In,
    count: In,
    out: Out,
    bias: MaybeIn = None,
    residual: MaybeIn = None,
    squares: MaybeIn = None,
    norm_weight: MaybeIn = None,
    weighted: MaybeOut = None,
    out_squares: MaybeOut = None,
    *,
    gated: bool = False,
    eps: float = 0.0,
) -> None:
    """out = gate(x @ weight.T / rms + bias) + residual, in float32 and rounded once. `weight` is [out, in].

    An RMS norm between two products is split over them. The first, given `norm_weight`, also writes `weighted`
    (its output times that weight) and `out_squares` ([group, row]: its output's partial sums of squares). The
    second takes those as `x` and `squares`, and divides by the root mean square after it has multiplied.
    """
    live = int(count)
    if not live:
        return
    y = _product(x[:live].float(), weight)
    if squares is not None:
        y = y * torch.rsqrt(squares[:, :live].sum(0) / x.shape[1] + eps)[:, None]
    if bias is not None:
        y = y + bias
    if gated:
        y = layers.gated(y)
    if residual is not None:
        y = y + residual[:live]
    out[:live] = y
    if norm_weight is not None and weighted is not None and out_squares is not None:
        y = out[:live].float()
        weighted[:live] = y * norm_weight
        padded = torch.nn.functional.pad(y.square(), (0, -y.shape[1] % SQUARE_GROUP))
        out_squares[:, :live] = padded.view(live, -1, SQUARE_GROUP).sum(2).T


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.dtype != torch.float32:
        parts = torch.split(weight, max(1, _WIDEN_ELEMENTS // x.shape[1]))
        return torch.cat([_product(x, part.float()) for part in parts], dim=1)
    # With the weight on the left, BLAS streams it once; on the right it packs it first, at up to three times the cost.
    # And it may give a thin product one thread, whereas it spreads a batch of them over all.
    bands = math.gcd(len(weight), _BANDS)
    return torch.bmm(weight.view(bands, -1, x.shape[1]), x.T.expand(bands, -1, -1)).view(len(weight), -1).T
