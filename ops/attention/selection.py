"""Sparse attention: a row scores the closed groups of tokens before it, and attends to the best and to the open one.

A row that stands at position i has (i + 1) // group closed groups. `shift` is as in `ops.attention.dense`, and `keys`
as in `ops.attention.group_keys`. A row of `chosen` lists as many groups as the budget allows, in ascending order.

A selector may be confined to a row's `candidates`, which are blocks of `block` groups. They are listed like `chosen`,
and the block of the last closed group is one without being listed. Scores then count only the groups in those blocks.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from recipec.ops.attention.cache import decoded
from recipec.ops.attention.dense import attended, store_gated
from recipec.ops.attention.group_keys import key_places
from recipec.ops.registry import In, MaybeIn, Out, op
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.records import Lane

_ROWS_AT_ONCE = 256  # bounds the memory of a mask


@op
def score_groups(
    queries: In,
    keys: In,
    lanes: In,
    page_table: In,
    scores: Out,
    weights: MaybeIn = None,
    candidates: MaybeIn = None,
    *,
    budget: int,
    shift: int,
    first_lane: int,
    batch: int,
    skipped: int,
    width: int,
    prompt: bool,
    first_query: int = 0,
    block: int = 0,
) -> None:
    """The sum over heads of relu(query . key) / sqrt(size), for the closed groups of rows that have too many.

    It works on `width` rows of each lane, after the first `skipped`. `scores` is [batch, width, groups].
    A row of `weights` ends with a factor for each head, which is divided by the root of their number.
    """
    _, per_page, size = keys.shape
    group = PAGE_TOKENS // per_page
    for index, slot, own, closed in _slabs(lanes[first_lane : first_lane + batch], skipped, width, group, shift):
        if closed[-1] <= budget:
            continue
        groups = torch.arange(int(closed[-1]))
        compressed = keys[key_places(page_table[slot], groups, group, shift)].float()
        total = torch.zeros(len(closed), len(groups))
        heads = torch.split(queries[own, first_query:].float(), size, dim=1)
        for from_end, head in enumerate(heads, -len(heads)):
            factor = 1 if weights is None else weights[own, from_end, None].float() * len(heads) ** -0.5
            total += (head @ compressed.T).relu_() * factor
        if candidates is not None:
            eligible, closed = _eligible(candidates[own], closed, block)
            total, groups = total.gather(1, eligible), torch.arange(eligible.shape[1])
        written = scores[index, : len(closed), : len(groups)]
        written.copy_(torch.where((groups < closed[:, None]) & (closed[:, None] > budget), total * size**-0.5, written))


@op
def choose_groups(
    scores: In,
    lanes: In,
    chosen: Out,
    candidates: MaybeIn = None,
    *,
    group: int,
    shift: int,
    first_lane: int,
    batch: int,
    skipped: int,
    block: int = 0,
) -> None:
    """The closed groups with the highest `scores`, which are laid out as `score_groups` leaves them.

    Ties go to the lower group, and NaN counts as the lowest score. A row whose closed groups fit gets 0, 1, 2...
    """
    budget, width = chosen.shape[1], scores.shape[1]
    for index, _, own, closed in _slabs(lanes[first_lane : first_lane + batch], skipped, width, group, shift):
        if closed[-1] <= budget:
            chosen[own] = torch.arange(budget)
            continue
        eligible = torch.arange(int(closed[-1])).expand(len(closed), -1)
        if candidates is not None:
            eligible, closed = _eligible(candidates[own], closed, block)
        groups = torch.arange(eligible.shape[1])
        values = scores[index, : len(closed), : len(groups)]
        scored = (groups < closed[:, None]) & (closed[:, None] > budget) & ~values.isnan()
        values = torch.where(scored, values, -torch.inf)
        cut = values.topk(budget, sorted=False).values.amin(1, keepdim=True)
        above, tied = values > cut, values == cut
        kept = above | tied & (tied.cumsum(1) <= budget - above.sum(1, keepdim=True))
        chosen[own] = eligible[kept].view(-1, budget)


@op
def score_blocks(
    scores: In, lanes: In, peaks: Out, *, block: int, budget: int, group: int, first_lane: int, batch: int, skipped: int
) -> None:
    """The best score in each block before that of a row's last closed group, for rows that have too many of those.

    To `choose_groups` they are groups of `block` x `group` tokens, with a shift of `group`.
    """
    some = lanes[first_lane : first_lane + batch]
    for index, _, _, earlier in _slabs(some, skipped, scores.shape[1], block * group, group):
        for row, blocks in enumerate(earlier.tolist()):
            if blocks > budget:
                values = scores[index, row, : blocks * block].view(blocks, block)
                peaks[index, row, :blocks] = torch.where(values.isnan(), -torch.inf, values).amax(1)


@op
def sparse_attention(
    queries: In,
    cache: In,
    page_table: In,
    chosen: In,
    rows: In,
    lanes: In,
    count: In,
    out: Out,
    gates: MaybeIn = None,
    chosen_lanes: MaybeIn = None,
    k_scale: MaybeIn = None,
    v_scale: MaybeIn = None,
    arrivals: MaybeIn = None,
    *,
    group: int,
    first_lane: int,
    batch: int,
    width: int,
    prompt: bool,
    first_gate: int = 0,
    shift: int = 0,
    scale: float | None = None,
) -> None:
    """As `ops.attention.dense.attention`, but a row sees only its chosen groups and what follows its last closed group.

    With `chosen_lanes`, `chosen` belongs to earlier rows that were packed that way. A row then takes its choice and its
    closed groups from the last of those in its lane. If there is none, it sees everything.

    `arrivals` are as for `attention`.
    """
    for skipped in range(0, width, _ROWS_AT_ONCE):
        some = lanes[first_lane : first_lane + batch]
        for index, slot, own, ends in _slabs(some, skipped, _ROWS_AT_ONCE, 1, shift):
            choices, closed = chosen[own], ends // group
            if chosen_lanes is not None:
                earlier = chosen_lanes[first_lane + index].tolist()
                length = earlier[Lane.ROWS]
                choices = chosen[earlier[Lane.FIRST_ROW] + length - 1].expand(len(ends), -1)
                closed = torch.full_like(
                    ends, max(earlier[Lane.POSITION] + length - shift, 0) // group if length else 0
                )
            visible = _visible(choices, closed, ends, group)
            seen = visible.any(0).nonzero()[:, 0]
            stored = seen + shift
            entries = cache[page_table[slot, stored // PAGE_TOKENS], :, :, stored % PAGE_TOKENS].permute(1, 2, 0, 3)
            entries = decoded(entries, k_scale, v_scale)
            store_gated(out, own, attended(queries[own], entries, visible[:, seen], scale), gates, first_gate)


def _slabs(lanes: Tensor, skipped: int, width: int, group: int, shift: int) -> Iterator[tuple[int, int, slice, Tensor]]:
    """For each lane with rows after the first `skipped`: its index, its slot, `width` of them, their closed groups."""
    for index, (slot, first, length, position) in enumerate(lanes.tolist()):
        if (end := min(length, skipped + width)) > skipped:
            closed = (torch.arange(skipped, end) + position + 1 - shift).clamp(min=0) // group
            yield index, slot, slice(first + skipped, first + end), closed


def _eligible(candidates: Tensor, closed: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The groups in each row's candidates, [row, place], and how many they are. Later places hold other groups."""
    earlier = (closed - 1).clamp(min=0) // block
    listed = earlier.clamp(max=candidates.shape[1])
    dropped = (earlier - listed) * block
    places = torch.arange(int((closed - dropped).max()))
    from_list = candidates[:, (places // block).clamp(max=candidates.shape[1] - 1)] * block + places % block
    groups = torch.where(places < listed[:, None] * block, from_list, places + dropped[:, None])
    return groups.clamp(max=int(closed[-1]) - 1), closed - dropped


def _visible(choices: Tensor, closed: Tensor, ends: Tensor, group: int) -> Tensor:
    """[row, position]. A row's `end` is one past the position at which it stands."""
    positions, groups = torch.arange(int(ends[-1])), int(ends[-1]) // group + 1
    kept = torch.arange(groups) >= closed[:, None]
    listed = torch.arange(choices.shape[1]) < closed[:, None]
    kept.scatter_(1, torch.where(listed, choices, groups - 1).long(), True)
    return kept[:, positions // group] & (positions < ends[:, None])
