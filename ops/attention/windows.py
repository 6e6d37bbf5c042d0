"""Attention over a sliding window and over chosen entries of a compressed past. One vector is both key and value.

A layer's window is a ring. The rows at hand have their `entries` in scratch until they have attended, so
a long chunk cannot overwrite what its first rows need. A compressed `cache` is [page, PAGE_TOKENS / group, size], and
may be read by many layers. RoPE rotates the last dimensions of a vector, in neighbouring pairs.
"""

import math

import torch
from torch import Tensor

from recipec.ops.attention.group_keys import close_groups, key_places
from recipec.ops.attention.rounding import rounded
from recipec.ops.layers.elementwise import normalized
from recipec.ops.recurrent.rings import live_lanes, remember, with_history
from recipec.ops.registry import In, InOut, MaybeIn, MaybeOut, Out, op
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.records import MAX_WIDTH, Row

_ROWS_AT_ONCE = 64  # bounds the memory of the entries that rows see


def rotated_pairs(heads: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """Takes float32 [row, head, dimension], and `angles` as `ops.attention.dense.rope_angles` gives them."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    still = heads.shape[-1] - angles.shape[1]
    even, odd, sin = heads[..., still::2], heads[..., still + 1 :: 2], sin * direction
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([heads[..., :still], pairs.flatten(-2)], dim=-1)


@op
def rope_latents(
    x: In,
    angles: In,
    count: In,
    out: Out,
    norm: MaybeIn = None,
    q_norm: MaybeIn = None,
    query_latent: MaybeOut = None,
    *,
    size: int,
    eps: float = 0.0,
    rounding: str | None = None,
) -> None:
    """A row ends with vectors of this size, which are normed, rotated and rounded. It may start with a query latent."""
    live = int(count)
    vectors = torch.unflatten(x[:live, -out.shape[1] :].float(), 1, (-1, size))
    vectors = vectors if norm is None else normalized(vectors, norm, eps)
    out[:live] = rounded(rotated_pairs(vectors, angles[:live]), rounding).flatten(1)
    if q_norm is not None and query_latent is not None:
        query_latent[:live] = normalized(x[:live, : len(q_norm)].float(), q_norm, eps)


@op
def cache_latents(
    x: In,
    norm: In,
    angles: In,
    rows: In,
    count: In,
    page_table: In,
    cache: Out,
    normed: MaybeOut = None,
    *,
    eps: float,
    rounding: str | None = None,
) -> None:
    """A row starts with a vector, which is normed. If the row closes a group, that is rotated, rounded and cached."""
    live, (_, per_page, size) = int(count), cache.shape
    group, vectors = PAGE_TOKENS // per_page, normalized(x[:live, :size].float(), norm, eps)
    if normed is not None:
        normed[:live] = vectors
    closes = (rows[:live, Row.POSITION] + 1) % group == 0
    slot, position = rows[:live][closes, Row.SLOT], rows[:live][closes, Row.POSITION]
    entries = rounded(rotated_pairs(vectors[:, None], angles[:live]), rounding)[closes, 0]
    cache[page_table[slot, position // PAGE_TOKENS], position % PAGE_TOKENS // group] = entries.to(cache.dtype)


@op
def pool_rows(
    projected: In,
    lanes: In,
    ring: InOut,
    out: Out,
    *,
    layer: int,
    first_lane: int,
    batch: int,
    width: int,
    margin: int = MAX_WIDTH,
) -> None:
    """A row starts with values, and then a gate for each. The ring remembers both, and has a group for its history.

    A row that closes a group gets the sum of its values, each under a softmax of its gates. The others get zeros.
    """
    group, size = ring.shape[2] - margin, out.shape[1]
    for slot, own, position in live_lanes(lanes, first_lane, batch):
        closing, members = close_groups(ring[slot, layer], projected[own, : 2 * size], position, group, 0)
        pooled = (members[..., :size] * members[..., size:].softmax(1)).sum(1)
        out[own] = 0
        out[own.start + (closing + 1) * group - 1 - position] = pooled.to(out.dtype)


@op
def attend_window(
    queries: In,
    angles: In,
    sink: In,
    entries: In,
    rows: In,
    lanes: In,
    count: In,
    ring: InOut,
    out: Out,
    cache: MaybeIn = None,
    page_table: MaybeIn = None,
    chosen: MaybeIn = None,
    arrivals: MaybeIn = None,
    *,
    layer: int,
    first_lane: int,
    batch: int,
    width: int,
    prompt: bool,
    block: bool = False,
    margin: int = MAX_WIDTH,
) -> None:
    """Each row attends to the window that ends with it, and to its `chosen` groups. The ring then takes the entries.

    A row of `queries` starts with its heads. They are rotated here, and the results are rotated back. Each head's
    `sink` is one more score, whose value is zero.

    The rows of a `block` all see each other and the whole window before the first of them, and the ring stays as it is.
    `arrivals` are as for `ops.attention.dense.attention`.
    """
    size, window = entries.shape[1], ring.shape[2] - margin
    for slot, own, position in live_lanes(lanes, first_lane, batch):
        recent = with_history(ring[slot, layer], entries[own], position, window).float()
        for offsets in torch.split(torch.arange(own.stop - own.start), _ROWS_AT_ONCE):
            some = own.start + offsets
            places = (
                torch.arange(len(recent)).expand(len(some), -1)
                if block
                else offsets[:, None] + 1 + torch.arange(window)
            )
            seen, visible = recent[places], places + position >= window
            if cache is not None and page_table is not None and chosen is not None:
                far, listed = _chosen_entries(cache, page_table[slot], chosen[some], position + offsets)
                seen, visible = torch.cat([seen, far], dim=1), torch.cat([visible, listed], dim=1)
            heads = torch.unflatten(queries[some, : out.shape[1]].float(), 1, (-1, size))
            scores = rotated_pairs(heads, angles[some]).to(queries.dtype).float() @ seen.mT / math.sqrt(size)
            scores = torch.where(visible[:, None], scores, -torch.inf)
            shares = torch.cat([scores, sink[:, None].expand(len(some), -1, 1)], dim=2).softmax(2)
            out[some] = rotated_pairs(shares[..., :-1] @ seen, angles[some], direction=-1).flatten(1).to(out.dtype)
        if not block:
            remember(ring[slot, layer], entries[own], position)


@op
def remember_entries(
    entries: In, lanes: In, ring: InOut, *, layer: int, first_lane: int, batch: int, width: int
) -> None:
    """For a window that is fed by rows which do not attend to it."""
    for slot, own, position in live_lanes(lanes, first_lane, batch):
        remember(ring[slot, layer], entries[own], position)


def _chosen_entries(cache: Tensor, pages: Tensor, chosen: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """[row, choice, size], and which of those a row has. The others are zeros."""
    group = PAGE_TOKENS // cache.shape[1]
    listed = torch.arange(chosen.shape[1]) < (positions[:, None] + 1) // group
    entries = torch.zeros(*chosen.shape, cache.shape[2])
    entries[listed] = cache[key_places(pages, chosen[listed], group, 0)].float()
    return entries, listed
