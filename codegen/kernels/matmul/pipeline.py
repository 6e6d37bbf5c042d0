"""The constants of `pipeline.j2`: where things lie in shared memory, and the sizes of its copies."""

import math

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.site import Site, blocks, has_pdl
from recipec.codegen.tuning.matmuls import LINE_BYTES, Matmul, MatmulTile
from recipec.schema.buffers import ITEM_BYTES
from recipec.schema.layouts import tile_height
from recipec.schema.targets import MULTIPROCESSORS

_RELEASE_BYTES = 120 << 10  # that a multiprocessor has yet to read when the next launch may start: some 5 us


def pipeline_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    slices, slice_warps = shape.slices, tile.warps // shape.slices
    steps, step_bytes = blocks(shape.inputs // slices, tile.depth), shape.code_bytes(tile.depth)
    x_offset = slices * tile.columns * step_bytes
    sum_rows, sum_columns = max(8, tile.rows), tile.columns + 4  # the padding spreads a warp's stores over the banks
    table_offset = max(min(tile.stages, steps) * shape.stage_bytes(tile), 4 * slices * sum_rows * sum_columns)
    return _scale_constants(site, shape, tile) | {
        "pipelined": True,
        "warp_fragments": tile.columns // 16 // slice_warps,
        "slice_warps": slice_warps,
        "has_idle_warps": power_of_two(tile.warps) > tile.warps,
        **_fetch_constants(shape, tile),
        "steps": steps,
        "release_step": _release_step(site, shape, steps, step_bytes) if has_pdl(site.target) else None,
        "height": tile_height(site["weight"][0]) if shape.integer else 1,
        "span": 64 if shape.integer else min(LINE_BYTES, step_bytes),
        "row_bytes": shape.code_bytes(shape.inputs),
        "slice_bytes": shape.code_bytes(shape.inputs // slices),
        "step_bytes": step_bytes,
        "x_columns": shape.inputs if "order" in site else site["x"][1] // int(site.op.attributes.get("sections", 1)),
        "x_bytes": shape.x_bytes(tile),
        "x_offset": x_offset,
        "scales_offset": x_offset + slices * shape.x_bytes(tile),
        "stage_bytes": shape.stage_bytes(tile),
        "sum_rows": sum_rows,
        "sum_columns": sum_columns,
        "table_offset": table_offset,  # of the weight's rows for this block, and then those of x
        "own_shared_bytes": blocks(table_offset + 4 * (power_of_two(tile.columns) + tile.rows), LINE_BYTES)
        * LINE_BYTES,
    }


def _release_step(site: Site, shape: Matmul, steps: int, step_bytes: int) -> int:
    """Experts release sooner, since some of their blocks may have no work.

    Those that route wait until halfway, since the next launch's copies would starve their slowest blocks.
    """
    if shape.routes:
        return (steps - 1) // 2
    late = _RELEASE_BYTES * MULTIPROCESSORS[site.target] / (shape.fragments() * 16 * step_bytes)
    return max(0, steps - max(1, round(2 * late if shape.experts else late)))


def _fetch_constants(shape: Matmul, tile: MatmulTile) -> Constants:
    """A step takes little of each row of floats, and DRAM prefers long runs, so a miss in L2 fetches later steps too.

    That delays the first step, which costs experts more than they gain, and x, which bounds more than 8 rows.
    """
    scattered = shape.quantized and not shape.integer and not shape.experts
    has_codes = scattered and tile.rows <= 8 and shape.code_bytes(tile.depth) <= LINE_BYTES
    return {"fetched_codes": 2 * LINE_BYTES * has_codes, "fetched_scales": LINE_BYTES * scattered}


def _scale_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    """One or two lanes copy a row's scales, in the largest pieces that they allow."""
    row_bytes = site["scales"][1] * ITEM_BYTES[site.buffers["scales"].dtype] if "scales" in site else 0
    step_bytes = shape.scale_bytes(tile.depth) if row_bytes else 0
    piece = math.gcd(row_bytes // shape.slices, step_bytes, 4 if shape.integer else 16)
    return {
        "row_scale_bytes": row_bytes,
        "slice_scale_bytes": row_bytes // shape.slices,
        "step_scale_bytes": step_bytes,
        "scale_copy": piece if row_bytes else 0,
        "scale_lanes": 1 if step_bytes % (2 * piece) else 2,
    }
