"""The tiles of dense and sparse attention. They are never tuned, since they settle a row's bits."""

import math
from dataclasses import dataclass, replace

from recipec.codegen.kernel import power_of_two
from recipec.schema.buffers import PAGE_TOKENS, DType, pages_for
from recipec.schema.targets import MULTIPROCESSORS, SHARED_KIB

MERGED_REGISTERS = 68  # of a thread, for the partial results that it loads at once

_WIDE_HEAD = 256  # dimensions; a latent is wider
_CROWDED_BLOCKS = 2048  # several times what a large GPU holds at once
_SPLITS_PER_BLOCK = 4
_NARROW_HEAD = 64
_TEAM_ROWS = 64
_ROUND_BLOCKS = 128  # of one row over a long context: about one to each multiprocessor of a large GPU
_FEW_SPLITS = 16  # so that no split has a second page within the first 1,024 tokens
_NEAR_PAGES = 8  # of each split that starts early
_FEW_QUERIES = 128
_CHOSEN_SPLITS = 17  # at most: two pages' worth to each, of a budget of 2,048 and what follows it
_SMALL_PAGE = 32 << 10  # bytes
_REGISTERS_OF_TWO = 176  # the fewest with which a multiprocessor has room for only two blocks of four warps


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # (token, query head) pairs that share a key head
    warps: int
    stages: int
    registers: int | None = None
    splits_per_block: int = 1  # of the KV cache, taken one after the other


@dataclass(frozen=True)
class RoundSplits:
    """Of each key head's pages. The first `near_pages` go round only half of them."""

    count: int
    near_pages: int


@dataclass(frozen=True)
class RoundTile:
    rows: int  # (token, query head) pairs that share a key head
    planes: int  # that shared memory holds, each with the keys or the values of a page
    registers: int  # of a thread, at most
    claims_registers: bool = False  # all of those, in place of padded shared memory
    alone: bool = False  # on its multiprocessor
    splits_per_block: int = 1


@dataclass(frozen=True)
class WarpgroupTile:
    rows: int  # 64 to each team, which is a warpgroup that attends
    keys: int  # of a step
    buffers: int  # steps that shared memory holds
    team_registers: int  # of a thread
    fetch_registers: int  # of a thread of the warpgroup that fetches
    held: int = 0  # dimensions of the queries that stay in registers, which spares shared memory's bandwidth

    @property
    def registers(self) -> int:
        """Of each thread at launch, before the warpgroups divide them."""
        teams = self.rows // _TEAM_ROWS
        return (teams * self.team_registers + self.fetch_registers) // (teams + 1)


@dataclass(frozen=True)
class SparseTile:
    heads: int  # at most, of those that share a key head
    entries: int  # of the cache, which one row's query heads take in at a time
    warps: int
    stages: int


def attention_tile(
    target: str, dtype: DType, head_size: int, split_kv: bool, width: int, fp8: bool, paged: bool
) -> AttentionTile:
    """Stages change when pages are fetched, and no arithmetic."""
    if dtype == "float32":
        return AttentionTile(16, warps=4, stages=1)
    shared = SHARED_KIB[target] * 1024
    wide_page, page_bytes = _page_bytes(head_size, fp8=False), _page_bytes(head_size, fp8)
    # The queries of 64 rows take half as much as a wide page, and must fit beside one with room to spare.
    rows = 16 if split_kv else 64 if 2 * wide_page <= shared else 32 if wide_page < shared else 16
    held = rows * (power_of_two(head_size) + PAGE_TOKENS) * 2  # bytes of the queries and their scores
    stages = 3 if 5 * page_bytes <= shared else 2 if page_bytes + held <= shared else 1
    if not split_kv and width <= PAGE_TOKENS and stages == 3:
        stages = 7  # a short chunk has few blocks, each of which walks the whole context and waits on memory
    elif split_kv and fp8 and stages == 3:
        stages = 5  # it takes longer over its bytes, so the next page must be on its way meanwhile
    if not paged and stages > 2:
        stages = (stages + 1) // 2  # an address from a page table takes two stages to each page, and a ring's one
    return AttentionTile(rows, warps=8 if head_size > _WIDE_HEAD else 4, stages=stages)


def warpgroup_tile(target: str, dtype: DType, head_size: int, fp8: bool, pairs: int) -> WarpgroupTile | None:
    """For a prompt of this many `pairs` in all, if the kernel for sm_90 suits it. Only its `keys` settle any bits."""
    if target != "sm_90" or dtype != "bfloat16" or head_size not in (64, 128, _WIDE_HEAD):
        return None
    wide = head_size == _WIDE_HEAD
    keys = PAGE_TOKENS if wide else 2 * PAGE_TOKENS
    if pairs <= _TEAM_ROWS * MULTIPROCESSORS[target]:
        return WarpgroupTile(_TEAM_ROWS, keys, 2 if wide else 3, 232, 120)
    if fp8:
        return WarpgroupTile(2 * _TEAM_ROWS, keys, 2, 216, 72)
    if wide:
        return WarpgroupTile(2 * _TEAM_ROWS, keys, 2, 240, 24, held=head_size // 2)
    return WarpgroupTile(2 * _TEAM_ROWS, keys, 2, 232, 40)


def attends_in_one_launch(target: str, dtype: DType, head_size: int, fp8: bool, planes: int = 2) -> bool:
    """Whether a round can. Its kernel holds a page in shared memory, and at most half as much beside it."""
    fits = 3 * planes * _page_bytes(head_size, fp8) // 4 <= SHARED_KIB[target] * 1024
    return dtype == "bfloat16" and head_size >= _NARROW_HEAD and fits


def round_splits(kv_heads: int, most: int, has_window: bool) -> RoundSplits:
    count = min(most, max(_FEW_SPLITS, power_of_two(-(-_ROUND_BLOCKS // kv_heads))))
    if has_window or count <= _FEW_SPLITS:
        return RoundSplits(count, 0)
    return RoundSplits(count, count // 2 * _NEAR_PAGES)


def round_tile(
    target: str, head_size: int, fp8: bool, pairs: int, lanes: int, kv_heads: int, kv_splits: int, mergers: int
) -> RoundTile:
    """For a round in one launch, in which each lane has `pairs` for each key head."""
    rows, page, sms = 8 if pairs <= 8 else 16, _page_bytes(head_size, fp8), MULTIPROCESSORS[target]
    blocks, shared = -(-pairs // rows) * lanes * kv_heads * kv_splits, SHARED_KIB[target] * 1024
    registers = 255 if page > _SMALL_PAGE else 128 if rows * head_size <= 1024 else 168
    if fp8 and page == _SMALL_PAGE and blocks <= sms:
        return RoundTile(rows, 4, registers, alone=True)  # decoding such pages takes most of a multiprocessor's time
    if target == "sm_90" and page <= _SMALL_PAGE and blocks + mergers <= 2 * sms:
        # These fit beside the matmul before them, and so have their first page when it ends.
        return RoundTile(rows, 3 if page == _SMALL_PAGE else 4, _REGISTERS_OF_TWO, claims_registers=True)
    if _groups_splits(blocks, lanes, kv_splits):
        return RoundTile(rows, 2, registers if rows * head_size <= 2048 else 255, splits_per_block=_SPLITS_PER_BLOCK)
    # A second page must not keep any block from starting. Many blocks hide each other's waits without one.
    return RoundTile(rows, 4 if -(-blocks // sms) * 5 * page // 2 <= shared else 2, registers)


def chosen_tile(sharing: int, entries: int) -> tuple[int, int]:
    """The heads of a tile, and the KV splits, for a round whose rows choose their entries."""
    return 8 if sharing <= 8 else 16, min(_CHOSEN_SPLITS, pages_for(entries))


def _groups_splits(blocks: int, lanes: int, kv_splits: int) -> bool:
    """Whether the GPU is still crowded when each block takes several splits."""
    return blocks >= _SPLITS_PER_BLOCK * _CROWDED_BLOCKS and min(lanes, kv_splits) >= _SPLITS_PER_BLOCK


def merged_heads(heads: int, head_size: int, rows: int) -> int:
    """To a block of four warps. Few queries are done soonest with two columns to a thread, and many with four."""
    columns = 256 if rows * heads <= _FEW_QUERIES else 512
    return math.gcd(heads, 4, max(1, columns // power_of_two(head_size)))


def _page_bytes(head_size: int, fp8: bool) -> int:
    """Of one head's keys and values."""
    return 2 * PAGE_TOKENS * power_of_two(head_size) * (1 if fp8 else 2)


def for_crowd(tile: AttentionTile, head_size: int, lanes: int, kv_splits: int, blocks: int) -> AttentionTile:
    """Many lanes want more blocks at once, and fewer in all: an empty split's block costs time too. No sum changes."""
    if blocks < _CROWDED_BLOCKS or head_size >= _WIDE_HEAD:
        return tile
    if _groups_splits(blocks, lanes, kv_splits):
        return replace(tile, stages=min(tile.stages, 2), registers=128, splits_per_block=_SPLITS_PER_BLOCK)
    return replace(tile, stages=min(tile.stages, 2), registers=96)


def sparse_tile(dtype: DType, head_size: int) -> SparseTile:
    """An entry's address takes two loads, so the loop needs three stages for each tile that it fetches ahead."""
    if dtype == "float32":
        return SparseTile(16, 16 if head_size > _WIDE_HEAD else 32, warps=4, stages=1)
    return SparseTile(32, 32, warps=8, stages=4) if head_size > _WIDE_HEAD else SparseTile(16, 32, warps=4, stages=4)
