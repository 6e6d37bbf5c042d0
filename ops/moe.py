"""A mixture of experts. A *pair* is a row and one of its chosen experts; row r's pairs are r * k to r * k + k - 1."""

from collections.abc import Callable
from typing import Any

import torch

from recipec.ops.layers.ranks import sum_ranks
from recipec.ops.matmul import fused, linear, pairs
from recipec.ops.registry import In, MaybeIn, MaybeOut, Out, op, op_with

LEAST_TOTAL = 1e-20  # added to the sum of the chosen probabilities

ARRIVAL_COLUMNS = 16  # of a mixture's output to one count of arrivals; every tile's width is a multiple of it

_ROUTING = ("renormalized", "scale", "logit_scale", "scoring")  # with `experts`, the attributes of `route`

_SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


@op
def route(
    logits: In,
    count: In,
    chosen: Out,
    shares: Out,
    bias: MaybeIn = None,
    expert_scales: MaybeIn = None,
    *,
    experts: int,
    renormalized: bool,
    scale: float = 1.0,
    logit_scale: float = 1.0,
    scoring: str = "sigmoid",
) -> None:
    """Each row's likeliest experts, best first, with their probabilities. Ties go to the lower id.

    A logit after the experts' is a shared expert's gate, whose sigmoid becomes the last share; without a gate, that
    share is 1. A row with a logit that is not finite still names real experts, and their shares are NaN.

    With a `bias`, each expert has odds of its own and there is no softmax. They are ranked by their sum with it.
    """
    live, picks = int(count), chosen.shape[1]
    scores = logits[:live].nan_to_num(0.0, 0.0, 0.0)
    own, gate = scores[:, :experts], scores[:, experts:]
    odds = (own * logit_scale).softmax(1) if bias is None else _SCORINGS[scoring](own)
    ranked = own if bias is None else odds + bias
    chosen[:live] = best = ranked.sort(dim=1, descending=True, stable=True).indices[:, :picks]
    odds = odds.gather(1, best)
    shares[:live, :picks] = scale * (odds / (odds.sum(1, keepdim=True) + LEAST_TOTAL) if renormalized else odds)
    if expert_scales is not None:
        shares[:live, :picks] *= expert_scales[best]
    shares[:live, :picks].masked_fill_(~logits[:live].isfinite().all(1, keepdim=True), torch.nan)
    shares[:live, picks:] = gate.sigmoid() if gate.shape[1] else 1


@op
def sort_pairs(chosen: In, count: In, members: Out, sizes: Out) -> None:
    """Lists each expert's pairs in rising order, in its row of `members`, and counts them."""
    ids = chosen[: int(count)].flatten()
    sizes[:] = ids.bincount(minlength=len(sizes))
    for expert, own in enumerate(torch.split(ids.argsort(stable=True), sizes.tolist())):
        members[expert, : len(own)] = own


@op
def expert_linear(
    x: In,
    weight: In,
    chosen: In,
    count: In,
    out: Out,
    scales: MaybeIn = None,
    factors: MaybeIn = None,
    order: MaybeIn = None,
    members: MaybeIn = None,
    sizes: MaybeIn = None,
    bias: MaybeIn = None,
    squares: MaybeIn = None,
    *,
    experts: int,
    layout: str = "plain",
    **folded: float,
) -> None:
    """Each pair's matmul with its expert's rows of `weight`. `x` has a row for each row, or one for each pair.

    `members` and `sizes`, from `sort_pairs`, only spare the kernel its search of `chosen`. What is `folded` in is
    `finish_norm`, or any epilogue of `ops.matmul.fused` that has attributes alone. A `bias` has an entry for each row
    of `weight`.
    """
    ids = chosen[: int(count)].flatten()
    outputs, pairs_per_input = len(weight) // experts, len(out) // len(x)
    for expert in set(ids.tolist()):
        own_pairs = (ids == expert).nonzero()[:, 0]
        sources, rows = own_pairs // pairs_per_input, range(expert * outputs, (expert + 1) * outputs)
        y = linear.multiplied(x[sources].float(), layout, weight, scales, factors, order, rows)
        own = {} if bias is None else {"bias": bias[rows.start : rows.stop]}
        own |= {} if squares is None else {"x": x, "squares": squares[:, sources]}
        out[own_pairs] = fused.finished(y, folded | own).to(out.dtype)


@op_with([fused.start_norm])
def sum_experts(
    routed: In,
    shares: In,
    count: In,
    out: Out,
    residual: MaybeIn = None,
    norm_weight: MaybeIn = None,
    normed: MaybeOut = None,
    *,
    eps: float = 0.0,
    **split_norm: torch.Tensor,
) -> None:
    """For a mixture with no shared expert, whose last matmul would do this. The sum goes on as in `sum_ranks`.

    A `norm_weight` with no `normed` is that of `fused.start_norm`.
    """
    total = fused.weighted_sum(routed, shares, int(count))
    sum_ranks(total[None], out, count=count, residual=residual, norm_weight=norm_weight, normed=normed, eps=eps)
    if norm_weight is not None and normed is None and len(total):
        fused.start_norm(out[: len(total)], out, norm_weight, **split_norm)


@pairs.with_side
@op_with([expert_linear, route])
def route_and_multiply(
    logits: In,
    count: In,
    chosen: Out,
    shares: Out,
    arrivals: Out,
    preference: MaybeIn = None,
    expert_scales: MaybeIn = None,
    *,
    experts: int,
    **arguments: Any,
) -> None:
    """`route`, whose bias is the `preference`, and then `expert_linear`, with any second matmul beside it.

    It also zeroes the `arrivals` of `multiply_and_sum`.
    """
    arrivals.zero_()
    own, side = pairs.parted(arguments)
    routing = {name: own.pop(name) for name in _ROUTING if name in own}
    route(logits, count, chosen, shares, preference, expert_scales, experts=experts, **routing)
    expert_linear(chosen=chosen, count=count, experts=experts, **own)
    if side:
        linear.linear(**side)


@op_with([expert_linear, fused.add_residual, fused.start_norm])
def multiply_and_sum(
    x: In,
    shares: In,
    arrivals: In,
    count: In,
    out: Out,
    shared: MaybeIn = None,
    **arguments: Any,
) -> None:
    """`expert_linear`, and then `sum_experts` or, given a `shared` expert's output, `fused.add_experts`.

    Unless each block holds all of a row's experts, they count their pairs in `arrivals`, and the last for a tile of
    columns sums them and puts the zero back.
    """
    names = ("residual", "norm_weight", "weighted", "out_squares")
    ending = {name: arguments.pop(name) for name in names if name in arguments}
    routed, live = out.new_empty(len(x), out.shape[1]), int(count)
    expert_linear(x=x, count=count, out=routed, **arguments)
    if shared is None:
        sum_experts(routed, shares, count, out, **ending)
    elif live:
        out[:live] = fused.finished(shared[:live], ending | {"routed": routed, "shares": shares, "out": out})
