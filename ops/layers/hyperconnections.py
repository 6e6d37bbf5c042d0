"""Hyperconnections, and their manifold-constrained form, mHC.

A residual row holds several streams one after another, each as wide as a block's input. In the mHC paper's terms,
`shares` are H_pre, `gains` are H_post and `blend` is H_res.
"""

import torch
from torch import Tensor

from recipec.ops.layers.elementwise import normalized
from recipec.ops.registry import In, MaybeIn, MaybeOut, Out, op
from recipec.schema.records import Row


def normalized_streams(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Takes [rows, streams, hidden]. Each stream has its own mean and its own part of the weight."""
    return normalized(x.float(), weight.view(x.shape[1:]), eps)


@op
def join_rows(
    x: In,
    y: In,
    count: In,
    out: Out,
    rows: MaybeIn = None,
    x_norm: MaybeIn = None,
    y_norm: MaybeIn = None,
    *,
    blank: int = 0,
    eps: float = 0.0,
) -> None:
    """Either side may be normed first. Given `rows`, one at the position `blank` gets zeros in place of `x`."""
    live = int(count)
    left, right = (
        own[:live] if norm is None else normalized(own[:live].float(), norm, eps)
        for own, norm in ((x, x_norm), (y, y_norm))
    )
    left = left if rows is None else torch.where(rows[:live, Row.POSITION, None] == blank, 0, left)
    out[:live] = torch.cat([left, right], dim=1)


@op
def split_streams(x: In, count: In, out: Out, out_count: Out) -> None:
    """Gives each stream a row of its own."""
    live = int(count)
    out.view(x.shape)[:live] = x[:live]
    out_count[0] = live * (len(out) // len(x))


@op
def spread_rows(x: In, count: In, out: Out, split: MaybeIn = None) -> None:
    """Every stream gets the row of `x`, plus its own row of `split`, which is laid out as by `split_streams`."""
    live = int(count)
    y = x[:live].float().repeat(1, out.shape[1] // x.shape[1])
    out[:live] = y if split is None else y + split.view(out.shape)[:live]


@op
def average_streams(x: In, count: In, out: Out, shares: MaybeIn = None) -> None:
    """Their mean, or their sum under `shares`."""
    live = int(count)
    streams = torch.unflatten(x[:live].float(), 1, (-1, out.shape[1]))
    out[:live] = streams.mean(1) if shares is None else (shares[:live, :, None] * streams).sum(1)


@op
def inject(x: In, update: In, gains: In, count: In, injected: Out, blend: MaybeIn = None) -> None:
    """Adds a block's output to each stream, times that stream's gain.

    A row of `blend` is a matrix [from, to], by which the streams are mixed first.
    """
    live, count_of_streams = int(count), gains.shape[1]
    streams = torch.unflatten(x[:live].float(), 1, (count_of_streams, -1))
    if blend is not None:
        streams = torch.unflatten(blend[:live], 1, (count_of_streams, -1)).mT @ streams
    injected[:live] = (streams + gains[:live, :, None] * update[:live, None]).flatten(1)


@op
def norm_streams(
    x: In,
    weight: In,
    count: In,
    out: Out,
    update: MaybeIn = None,
    gains: MaybeIn = None,
    injected: MaybeOut = None,
    *,
    streams: int,
    eps: float,
) -> None:
    """Given the operands of `inject`, it does that first and norms the rounded result, as the two ops would."""
    live = int(count)
    if update is not None and gains is not None and injected is not None:
        inject(x, update, gains, count, injected)
        x = injected
    out[:live] = normalized_streams(torch.unflatten(x[:live], 1, (streams, -1)), weight, eps).flatten(1)


@op
def mix_streams(x: In, down: In, up: In, count: In, out: Out, gains: MaybeOut = None) -> None:
    """The mean of the normed streams `x`, each gated through a low-rank pair of matmuls.

    `down` has one more row for each of the `gains`. The second matmul's input is rounded, as tensor cores need.
    """
    live, rank, streams = int(count), up.shape[1], x.shape[1] // out.shape[1]
    normed = x[:live].float()
    projected = normed @ down.float().T / streams
    low = torch.nn.functional.silu(projected[:, :rank]).to(up.dtype).float()
    out[:live] = torch.unflatten(torch.sigmoid(low @ up.float().T) * normed, 1, (streams, -1)).mean(1)
    if gains is not None:
        gains[:live] = 2 * torch.sigmoid(projected[:, rank:])


@op
def norm_and_mix_streams(
    x: In,
    weight: In,
    down: In,
    up: In,
    count: In,
    out: Out,
    next_gains: MaybeOut = None,
    update: MaybeIn = None,
    gains: MaybeIn = None,
    injected: MaybeOut = None,
    *,
    eps: float,
) -> None:
    """`norm_streams`, whose result is rounded, and then `mix_streams`, whose gains are the `next_gains`."""
    normed = torch.empty_like(x)
    norm_streams(x, weight, count, normed, update, gains, injected, streams=x.shape[1] // out.shape[1], eps=eps)
    mix_streams(normed, down, up, count, out, next_gains)


@op
def collapse_streams(
    x: In,
    weight: In,
    base: In,
    scale: In,
    norm: In,
    count: In,
    out: Out,
    next_gains: Out,
    next_blend: Out,
    update: MaybeIn = None,
    gains: MaybeIn = None,
    blend: MaybeIn = None,
    injected: MaybeOut = None,
    shares: MaybeIn = None,
    next_shares: MaybeOut = None,
    *,
    iterations: int,
    sinkhorn_eps: float,
    eps: float,
) -> None:
    """mHC: a block's normed input, as a weighted sum of the streams, and what `inject` needs for its output.

    One matmul of the whole normed row gives the logits of the weights, the gains and the blend. Each of the three
    has its own `scale`. Given the operands of `inject`, it does that first, as `norm_streams` does.

    Given `next_shares`, the weights go there, and the sum is under `shares`; without those it is the first stream.
    """
    live, streams = int(count), next_gains.shape[1]
    if update is not None and gains is not None and injected is not None:
        inject(x, update, gains, count, injected, blend)
        x = injected
    row, sizes = x[:live].float(), torch.tensor([streams, streams, streams**2])
    logits = normalized(row, torch.ones(()), eps) @ weight.float().T * scale.repeat_interleave(sizes) + base
    reading = logits[:, :streams].sigmoid() + sinkhorn_eps
    if next_shares is not None:
        next_shares[:live], reading = reading, torch.eye(1, streams) if shares is None else shares[:live]
    out[:live] = normalized((reading[:, :, None] * torch.unflatten(row, 1, (streams, -1))).sum(1), norm, eps)
    next_gains[:live] = 2 * logits[:, streams : 2 * streams].sigmoid()
    matrix = torch.unflatten(logits[:, 2 * streams :], 1, (streams, -1)).softmax(2) + sinkhorn_eps
    for step in range(2 * iterations - 1):  # columns first and last
        matrix = matrix / (matrix.sum(1 + step % 2, keepdim=True) + sinkhorn_eps)
    next_blend[:live] = matrix.flatten(1)
