"""Rotary attention over a layer's keys and values, which lie as `ops.attention.cache` says.

With a `shift`, a row is stored at its POSITION but stands at POSITION - shift. The first `shift` entries of the cache
are then never read, and a row that stands below 0 attends to nothing and gives zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from recipec.ops.attention.cache import read_entries, write_entries
from recipec.ops.layers.elementwise import normalized
from recipec.ops.recurrent.rings import live_lanes
from recipec.ops.registry import In, InOut, MaybeIn, Out, op, op_with
from recipec.schema.records import Place, Request, Row


def angles_at(positions: Tensor, frequencies: Tensor, gain: Tensor | None) -> Tensor:
    """A row has one position, or one for each frequency."""
    angles = (positions[:, None] if positions.dim() == 1 else positions).float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (1 if gain is None else gain)


def placed(
    positions: Tensor,
    slots: Tensor | int,
    places: Tensor | None,
    request: Tensor | None,
    waves: int,
    line_waves: int,
    column_waves: int,
) -> Tensor:
    """Multimodal RoPE, if there are `places`: where each position stands for each of `waves` frequencies.

    These go by time, line and column in turn, until the line and the column have had their numbers of them.
    """
    if places is None or request is None:
        return positions
    axes = torch.full((waves,), int(Place.TIME))
    axes[1 : 3 * line_waves : 3], axes[2 : 3 * column_waves : 3] = int(Place.LINE), int(Place.COLUMN)
    listed = (positions >= 0) & (positions < request[slots, Request.PLACED])
    later = positions - request[slots, Request.LAG]
    return torch.where(listed[:, None], places[slots, positions * listed][:, axes], later[:, None])


def rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotates as many leading dimensions of [row, head, dimension] as a row has cosines and sines."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads[..., : angles.shape[1]].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, heads[..., angles.shape[1] :]], dim=-1)


def rotated_qkv(
    qkv: Tensor,
    angles: Tensor,
    queries: Tensor,
    key_shape: Sequence[int],
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Rows as wide as those of `queries`, and keys and values as [row, 2, *key_shape]."""
    kv_heads, size = key_shape
    heads = queries.shape[1] // size
    split = torch.unflatten(qkv[:, : (heads + 2 * kv_heads) * size].float(), 1, (-1, size))
    qk, values = split[:, :-kv_heads], split[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        qk = normalized(qk, torch.cat([q_norm.expand(heads, size), k_norm.expand(kv_heads, size)]), eps)
    qk = rotated(qk, angles[: len(qkv)])
    return qk[:, :heads].flatten(1), torch.stack([qk[:, heads:], values], dim=1)


def attended(
    queries: Tensor,
    entries: Tensor,
    visible: Tensor | None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`entries` is [2, key head, entry, head size], or [1, ...] if the keys are the values. `visible` is [row, entry].

    A row that sees none gives zeros. Without `visible`, each sees all.
    """
    widened = entries[:, None].float()
    keys, values = widened[0], widened[-1]
    heads = queries.float().view(1, len(queries), -1, entries.shape[-1]).transpose(1, 2)
    if cap or sinks is not None:
        mixed = _softmax_by_hand(heads, keys, values, visible, scale or keys.shape[-1] ** -0.5, cap, sinks)
    else:
        mixed = scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
    mixed = mixed.transpose(1, 2).reshape(len(queries), -1)
    if visible is None:
        return mixed
    mixed = torch.where(visible.any(1, keepdim=True), mixed, 0)
    if mixed.sum().isnan():  # 0 x NaN is NaN, so a broken entry has also spoiled the rows that do not see it
        for row in mixed.isnan().any(1).nonzero()[:, 0].tolist():
            mixed[row] = attended(queries[row, None], entries[:, :, visible[row]], None, scale, cap, sinks)[0]
    return mixed


def _softmax_by_hand(
    heads: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    mixed, group = torch.empty_like(heads), heads.shape[1] // keys.shape[1]
    for head in range(heads.shape[1]):  # one at a time bounds the memory of the scores
        scores = heads[0, head] @ keys[0, head // group].T * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        mass = scores.logsumexp(1, keepdim=True)
        mass = mass if sinks is None else mass.logaddexp(sinks[head])
        mixed[0, head] = (scores - mass).exp() @ values[0, head // group]
    return mixed


def store_gated(out: Tensor, own: slice, mixed: Tensor, gates: Tensor | None, first_gate: int) -> None:
    out[own] = mixed if gates is None else mixed * gates[own, first_gate : first_gate + out.shape[1]].float().sigmoid()


@op
def rope_angles(
    frequencies: In,
    rows: In,
    count: In,
    out: Out,
    places: MaybeIn = None,
    request: MaybeIn = None,
    gain: MaybeIn = None,
    *,
    shift: int = 0,
    line_waves: int = 0,
    column_waves: int = 0,
) -> None:
    """Each row's cosines, then its sines, times any `gain`. Every layer shares them."""
    live = int(count)
    positions, slots = rows[:live, Row.POSITION] - shift, rows[:live, Row.SLOT]
    stands = placed(positions, slots, places, request, len(frequencies), line_waves, column_waves)
    out[:live] = angles_at(stands, frequencies, gain)


@op_with([write_entries])
def rope_store(
    qkv: In,
    angles: In,
    rows: In,
    count: In,
    page_table: In,
    queries: Out,
    cache: Out,
    q_norm: MaybeIn = None,
    k_norm: MaybeIn = None,
    *,
    eps: float = 0.0,
    value_norm: bool = False,
    **storage: Any,
) -> None:
    """A row starts with query, key and value heads. Norms and rotates the first two, and caches the last two.

    A `value_norm` has no weight.
    """
    live = int(count)
    *_, kv_heads, _, size = cache.shape
    queries[:live], entries = rotated_qkv(qkv[:live], angles, queries, (kv_heads, size), q_norm, k_norm, eps)
    if value_norm:
        entries[:, 1] = normalized(entries[:, 1], torch.ones(size), eps)
    write_entries(entries, rows[:live], cache, page_table, **storage)


@op
def rope_queries(qkv: In, angles: In, count: In, queries: Out, q_norm: In, *, eps: float) -> None:
    """As `rope_store`, for rows that hold only queries, all of whose dimensions rotate."""
    live = int(count)
    heads = normalized(torch.unflatten(qkv[:live].float(), 1, (-1, len(q_norm))), q_norm, eps)
    queries[:live] = rotated(heads, angles[:live]).flatten(1)


@op_with([read_entries])
def attention(
    queries: In,
    cache: In,
    page_table: In,
    rows: In,
    lanes: In,
    count: In,
    out: Out,
    gates: MaybeIn = None,
    sinks: MaybeIn = None,
    arrivals: MaybeIn = None,
    *,
    first_lane: int,
    batch: int,
    width: int,
    prompt: bool,
    first_gate: int = 0,
    shift: int = 0,
    window: int | None = None,
    scale: float | None = None,
    cap: float | None = None,
    growth: float = 0.0,
    growth_period: int = 1,
    **storage: Any,
) -> None:
    """Each row of `batch` lanes attends to its request's positions up to its own. A lane has at most `width` rows.

    `prompt` says that they are prefill chunks, which changes the kernels and not the result. The result is multiplied
    by the sigmoid of the columns of `gates` from `first_gate` on.

    A row sees at most `window` positions. Scores are bounded as `cap` x tanh(score / `cap`). A head's entry of `sinks`
    is one more score, whose value is 0. Queries are multiplied by 1 + `growth` x log(1 + POSITION // `growth_period`).

    Given `arrivals`, a zero for each head of each row, a round's kernel merges its own KV splits. It counts them there,
    and puts the zeros back.
    """
    for slot, own, position in live_lanes(lanes, first_lane, batch):
        end = position + own.stop - own.start
        seen, visible = range(max(shift, position + 1 - (window or end)), end), None
        entries = read_entries(cache, page_table, slot, position, seen, **storage)
        if not shift <= position == end - 1:
            keys, standing = torch.arange(seen.start, end), torch.arange(position, end)[:, None]
            visible = (keys <= standing) & (keys > standing - window) if window else keys <= standing
        grown = queries[own]
        if growth:
            periods = torch.arange(position, end)[:, None] // growth_period
            grown = (grown * (1 + growth * periods.log1p())).to(grown.dtype)
        store_gated(out, own, attended(grown, entries, visible, scale, cap, sinks), gates, first_gate)


@op_with([read_entries, attention])
def rope_attention(
    qkv: In,
    angles: In,
    rows: In,
    count: In,
    page_table: In,
    cache: InOut,
    out: Out,
    q_norm: MaybeIn = None,
    k_norm: MaybeIn = None,
    *,
    eps: float = 0.0,
    value_norm: bool = False,
    borrows: bool = False,
    **options: Any,
) -> None:
    """`rope_store`, or `rope_queries` if it `borrows` its cache, and then `attention`. All lanes are a round's."""
    queries = torch.empty_like(out)
    if borrows:
        assert q_norm is not None
        rope_queries(qkv, angles, count, queries, q_norm, eps=eps)
    else:
        own: dict[str, Any] = {name: options[name] for name in ("k_scale", "v_scale", "layer") if name in options}
        own |= {"eps": eps, "value_norm": value_norm}
        rope_store(qkv, angles, rows, count, page_table, queries, cache, q_norm, k_norm, **own)
    attention(queries, cache, page_table, rows, count=count, out=out, **options)
