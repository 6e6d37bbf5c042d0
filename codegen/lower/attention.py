"""Lowers attention. A round is split over stripes of the context and merged; a prompt is not split."""

import math

from recipec.codegen import tiles
from recipec.codegen.kernel import power_of_two
from recipec.codegen.site import Site, blocks, has_dependent_launch, lowers
from recipec.ops import attention as ops
from recipec.schema.buffers import ITEM_BYTES, PAGE_TOKENS

_STRIPED_BLOCKS = 256  # that one lane should be able to keep busy: about two to each multiprocessor of a large card
_MAX_STRIPES = 64
_ROPE_HEADS = 16  # to a block


@lowers(ops.rope_angles)
def rope_angles(site: Site) -> None:
    site.launch("rope_angles", [site["out"][0]], warps=1, half=site["frequencies"][0])


@lowers(ops.rope_store)
def rope_store(site: Site) -> None:
    _, kv_heads, _, size = site["cache"]
    capacity, columns = site["qkv"]
    site.launch(
        "rope_store",
        [capacity, blocks(columns // size, _ROPE_HEADS)],
        early=["count", "rows", "page_table", "angles"],
        heads=columns // size - 2 * kv_heads,
        kv_heads=kv_heads,
        size=size,
        block=_ROPE_HEADS,
        page_stride=site.stride("cache"),
        eps=site.op.attributes["eps"],
    )


@lowers(ops.attention)
def attention(site: Site) -> None:
    _, kv_heads, _, size = site["cache"]
    heads, dtype = site["queries"][1] // size, site.buffers["cache"].dtype
    first_lane, batch, width = (int(site.op.attributes[name]) for name in ("first_lane", "batch", "width"))
    # In a round, page j belongs to stripe j mod stripes. A prompt's row walks its pages in order, however the prompt
    # is cut into chunks. Neither kind's arithmetic varies with the shape, so a row's bits do not depend on its company.
    striped, capacity = not site.op.attributes["prompt"], batch * width
    assert not (striped and first_lane), "the workspace is indexed by row, so the lanes of rounds must come first"
    stripes = min(_MAX_STRIPES, power_of_two(blocks(_STRIPED_BLOCKS, kv_heads))) if striped else 1
    tile = tiles.attention_tile(site.target, dtype, size, striped, width)
    if striped:
        site.reserve("partials", (capacity, heads, stripes, size), "float32")
        site.reserve("shares", (capacity, heads, stripes), "float32")
    lines = PAGE_TOKENS * size * ITEM_BYTES[dtype] // tiles.LINE_BYTES
    site.launch(
        "attention",
        [kv_heads * stripes, blocks(width * heads // kv_heads, tile.rows), batch],
        warps=tile.warps,
        stages=tile.stages,
        early=["lanes", "page_table"],
        scalars={"first_lane": first_lane},
        dtype=dtype,
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        stripes=stripes,
        striped=striped,
        tile_rows=tile.rows,
        scale=math.log2(math.e) / math.sqrt(size),
        page_stride=site.stride("cache"),
        prefetch_lines=power_of_two(lines + 1) // 2 if striped and has_dependent_launch(site.target) else 0,
        line=tiles.LINE_BYTES // ITEM_BYTES[dtype],
    )
    if striped:
        site.launch(
            "merge_stripes",
            [heads, capacity],
            early=["count", "rows"],
            scalars={"batch": batch},
            heads=heads,
            size=size,
            stripes=stripes,
        )
