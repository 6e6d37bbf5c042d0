"""What `warpgroups.j2` needs: its constants, which lay out its shared memory, and launches before it."""

from recipec.codegen.kernel import Constants
from recipec.codegen.site import Site, blocks
from recipec.codegen.tuning.matmuls import LINE_BYTES, RING_MARGIN, SCALED_DEPTH, Matmul, MatmulTile
from recipec.schema.targets import SHARED_KIB

_RESCALED_ROWS = 2048  # from which a launch that rescales MXFP8's codes once costs less than each tile's doing so
_RESCALE_BLOCKS = 32  # of 128 codes, to a block of that launch
_MAP_BYTES = 128
_RING_ALIGNMENT, _BARRIER_BYTES = 1024, 16  # the latter of a stage
_SUM_PADDING = 4  # words of a row
# Registers of a thread that the loop needs beside its sums, and any sums of a group that it scales.
_LOOP_REGISTERS, _SCALING_REGISTERS = 76, 64
_REGISTERS = 252  # of the 255 that a thread may have, in fours


def rescale_codes(site: Site, shape: Matmul, constants: Constants) -> None:
    if shape.in_fp8 and shape.layout == "mxfp8" and shape.rows >= _RESCALED_ROWS:
        site.reserve("rescaled", site["weight"], "uint8")
        count = shape.outputs * shape.inputs // SCALED_DEPTH
        site.launch("rescale_codes", [blocks(count, _RESCALE_BLOCKS)], constants, total=count, own=_RESCALE_BLOCKS)


def warpgroup_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    """Also launches the kernel that describes x, in whichever copy the launches so far have left."""
    x_row_bytes = shape.inputs * (1 if shape.in_fp8 else 2)
    source = next(iter(site.given("rounded", "ordered", "x")))
    site.reserve("x_map", (_MAP_BYTES,), "uint8")
    sizes: Constants = {"x_rows": shape.rows, "x_row_bytes": x_row_bytes, "tile_rows": tile.rows}
    site.launch("describe_inputs", [1], sizes, warps=1, x_source=source)
    stages = tile.stages * (1 if shape.in_fp8 else 2)
    return _memory_constants(site.target, shape, tile, stages) | {
        "by_warpgroups": True,
        "x_row_bytes": x_row_bytes,
        "ring_stages": stages,
        "ahead": max(1, stages - 2),
        "scale_words": shape.scale_bytes(SCALED_DEPTH) // 4 if "scales" in site else 0,
    }


def _memory_constants(target: str, shape: Matmul, tile: MatmulTile, stages: int) -> Constants:
    """The ring has the stages of x, then the weight's slots. After it come any totals of slices.

    The sums then take the place of the last of these, and the barriers and the table of the weight's rows follow.
    """
    sums, sum_bytes, ring_bytes = tile.rows // 2, 4 * 2 * tile.columns, shape.ring_bytes(tile)
    weight_slots = blocks(tile.stages, 2)
    scales_sums = shape.in_fp8 or shape.partial_sums > 0
    spare_registers = _REGISTERS - _LOOP_REGISTERS - sums - scales_sums * min(sums, _SCALING_REGISTERS)
    kept = max(0, min(sums, spare_registers))
    room = SHARED_KIB[target] * 1024 - RING_MARGIN - ring_bytes
    shared = min(sums - kept, room // sum_bytes // 4 * 4) if shape.slices > 1 else 0
    sums_bytes = 4 * tile.rows * (tile.columns + _SUM_PADDING)
    barriers_at = max(ring_bytes + shared * sum_bytes, sums_bytes)
    table_at = barriers_at + stages * _BARRIER_BYTES
    return {
        "weight_slots": weight_slots,
        "weight_bytes": (ring_bytes - stages * 128 * tile.rows) // weight_slots,
        "ring_bytes": ring_bytes,
        "kept_sums": kept,
        "shared_sums": shared,
        "sum_stride": tile.columns + _SUM_PADDING,
        "sums_at": barriers_at - sums_bytes,
        "barriers_at": barriers_at,
        "table_at": table_at,
        "own_shared_bytes": _RING_ALIGNMENT + blocks(table_at + 4 * tile.columns, LINE_BYTES) * LINE_BYTES,
        "lent_shared_bytes": barriers_at - sums_bytes,
    }
