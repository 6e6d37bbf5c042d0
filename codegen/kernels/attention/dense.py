"""Lowers RoPE and the KV cache, and launches the attention kernels that suit any GPU, head size and number type."""

import math
from collections.abc import Sequence

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.site import Site, blocks, has_pdl, lowers
from recipec.codegen.tuning.attention_tiles import attention_tile, for_crowd
from recipec.codegen.tuning.matmuls import LINE_BYTES
from recipec.ops.attention import cache, latents
from recipec.ops.attention import dense as ops
from recipec.schema.buffers import DIRECT_PAGES, ITEM_BYTES, PAGE_TOKENS, pages_for
from recipec.schema.targets import capability

MAX_KV_SPLITS = 64

_KV_SPLIT_BLOCKS = 256  # that one lane should be able to keep busy: about two to each multiprocessor of a large GPU
_ROPE_BLOCK = 1024  # elements
_SETTLED_BLOCK = 8192  # elements
_MERGED_BY_A_WARP = 2048  # values, at most
_MERGING_REGISTERS = 128  # so that ptxas starts every load before it waits for one


def cache_constants(site: Site) -> Constants:
    """For `kv.j2`. A kernel that reaches a ring also needs `ring_scalars`."""
    *outer, _, kv_heads, _, size = site["cache"]
    return {
        "kv_heads": kv_heads,
        "size": size,
        "ring": outer[-1] if outer else 0,
        "spills": "spill" in site,
        "direct_pages": DIRECT_PAGES,
        "fp8": site.buffers["cache"].dtype == "uint8",
        "converts_fp8": capability(site.target) >= 89,
        "scaled_by_head": tuple(name for name in site.given("k_scale", "v_scale") if site[name] != (1,)),
    }


def ring_scalars(site: Site) -> dict[str, int]:
    return site.integers("layer") if "layer" in site.op.attributes else {}


def reach_of(site: Site) -> int | None:
    """How many earlier positions a row sees, if not all."""
    attributes = site.op.attributes
    return int(attributes["window"]) - 1 if "window" in attributes else int(attributes.get("reach", 0)) or None


def attention_constants(site: Site) -> Constants:
    size, scale, cap = site["cache"][-1], site.op.attributes.get("scale"), site.op.attributes.get("cap")
    return cache_constants(site) | {
        "dtype": site.buffers["queries"].dtype,
        "heads": site["queries"][1] // size,
        "shift": site.attribute("shift") or 0,
        "reach": reach_of(site),
        "slides": "window" in site.op.attributes or site.attribute("slides"),
        "cap": cap and float(cap) / float(scale or size**-0.5),  # of a product before its scale
        "scale": math.log2(math.e) * float(scale) if scale else math.log2(math.e) / math.sqrt(size),
        "growth": site.op.attributes.get("growth"),
        "growth_period": site.op.attributes.get("growth_period"),
        "gate_stride": site["gates"][1] if "gates" in site else 0,
        "first_gate": site.attribute("first_gate"),
    }


def prefetch_constants(site: Site, parameter: str, elements: int, wanted: bool) -> Constants:
    """For a kernel that pulls runs of `elements` of a buffer into L2 while the launch before it still runs."""
    line = LINE_BYTES // ITEM_BYTES[site.buffers[parameter].dtype]
    lines = power_of_two(elements // line + 1) // 2
    return {"prefetch_lines": lines if wanted and has_pdl(site.target) else 0, "line": line}


@lowers(ops.rope_angles)
def rope_angles(site: Site) -> None:
    attributes = ["shift", "line_waves", "column_waves"]
    site.launch("rope_angles", [site["out"][0]], warps=1, attributes=attributes, half=site["frequencies"][0])


@lowers(ops.rope_store)
def rope_store(site: Site) -> None:
    *_, kv_heads, _, size = site["cache"]
    stored_heads = 0 if site.attribute("borrows") else kv_heads
    rotate_heads(site, stored_heads, size, early=["count", "rows", "page_table", "angles"])


@lowers(ops.rope_queries)
def rope_queries(site: Site) -> None:
    rotate_heads(site, 0, site["q_norm"][0], early=["count", "angles"])


def rotate_heads(site: Site, kv_heads: int, size: int, early: Sequence[str]) -> None:
    capacity, stride = site["qkv"]
    heads, rotary = site["queries"][1] // size, site["angles"][1]
    block = max(1, _ROPE_BLOCK // power_of_two(size))
    site.launch(
        "rope_store",
        [capacity, blocks(heads + 2 * kv_heads, block)],
        cache_constants(site) if "cache" in site else {"ring": 0, "fp8": False},
        contract=False,
        early=[*early, *site.given("q_norm", "k_norm")],
        scalars=ring_scalars(site),
        attributes=["eps", "value_norm"],
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        rotary=rotary,
        stride=stride,
        block=block,
    )


@lowers(cache.settle_ring)
def settle_ring(site: Site) -> None:
    pages, *page = site["spill"]
    grid = [blocks(math.prod(page), _SETTLED_BLOCK), min(pages, site["cache"][1])]
    scalars = ring_scalars(site) | {"lane": site["lanes"][0] - 1}
    site.launch("settle_ring", grid, cache_constants(site), early=["lanes"], scalars=scalars, block=_SETTLED_BLOCK)


@lowers(latents.store_latents)
def store_latents(site: Site) -> None:
    capacity, stride = site["projected"]
    site.launch(
        "store_latents",
        [capacity],
        early=["count", "rows", "page_table", "q_norm", "kv_norm"],
        attributes=["eps"],
        stride=stride,
        query_rank=site["q_norm"][0],
        rank=site["kv_norm"][0],
    )


def kv_split_count(site: Site) -> int:
    reach = reach_of(site)
    useful = MAX_KV_SPLITS if reach is None else min(MAX_KV_SPLITS, pages_for(max(reach, 1)) + 1)
    return power_of_two(min(useful, blocks(_KV_SPLIT_BLOCKS, site["cache"][-3])))


def attend_densely(site: Site, kv_splits: int = 1, dense_below: int = 0) -> None:
    """Unless `dense_below` is 0, rows from that position on are left out."""
    (*_, kv_heads, _, size), split_kv = site["cache"], not site.attribute("prompt")
    heads = site["queries"][1] // size
    batch, width = site.integers("batch", "width").values()
    fp8, paged = site.buffers["cache"].dtype == "uint8", not ring_scalars(site)
    tile = attention_tile(site.target, site.buffers["queries"].dtype, size, split_kv, width, fp8, paged)
    row_tiles = blocks(min(width, dense_below or width) * heads // kv_heads, tile.rows)
    tasks = kv_heads * kv_splits * row_tiles * batch
    if split_kv:
        tile = for_crowd(tile, size, batch, kv_splits, tasks)
    # An FP8 cache is for long contexts, which outgrow L2. So the tiles of rows that read the same pages run together.
    grid, tiles_first = [kv_heads * kv_splits // tile.splits_per_block, row_tiles], split_kv and fp8
    site.launch(
        "attention",
        [*(reversed(grid) if tiles_first else grid), batch],
        attention_constants(site),
        prefetch_constants(site, "cache", PAGE_TOKENS * size, wanted=split_kv),
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        spread=split_kv,
        eager=split_kv and tasks <= _KV_SPLIT_BLOCKS,
        early=["lanes", "page_table"],
        scalars=site.integers("first_lane") | ring_scalars(site),
        tiles_first=tiles_first,
        kv_splits=kv_splits,
        split_kv=split_kv,
        splits_per_block=tile.splits_per_block,
        dense_below=dense_below,
        tile_rows=tile.rows,
    )


def reserve_kv_splits(site: Site, kv_splits: int, size: int) -> None:
    first_lane, batch, width = site.integers("first_lane", "batch", "width").values()
    assert not first_lane, "the workspace is indexed by row, so the lanes of rounds must come first"
    shape = (min(batch * width, site["out"][0]), site["out"][1] // size, kv_splits)
    site.reserve("partials", (*shape, size), "float32")
    site.reserve("shares", (*shape, 2), "float32")  # `merging.j2` has two numbers to a split, and other kernels one


def merging_warps(site: Site) -> int:
    _, _, kv_splits, size = site["partials"]
    return max(1, power_of_two(kv_splits) * power_of_two(size) // _MERGED_BY_A_WARP)


def merge_kv_splits(site: Site, kv_splits: int) -> None:
    capacity, heads, _, _ = site["partials"]
    site.launch(
        "merge_kv_splits",
        [heads, capacity],
        attention_constants(site),
        warps=merging_warps(site),
        registers=_MERGING_REGISTERS,
        spread=True,
        eager=True,
        early=["count", "rows"],
        scalars=site.integers("batch"),
        kv_splits=kv_splits,
    )
