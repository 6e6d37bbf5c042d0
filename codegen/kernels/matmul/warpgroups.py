"""What `warpgroups.j2` needs: its constants, which lay out its shared memory, and perhaps a launch before it."""

from recipec.codegen.kernel import Constants
from recipec.codegen.site import Site, blocks
from recipec.codegen.tuning.matmuls import SCALED_DEPTH, Matmul, MatmulTile
from recipec.schema.targets import SHARED_KIB

_RESCALED_ROWS = 2048  # from which a launch that rescales MXFP8's codes once costs less than each tile's doing so
_RESCALE_BLOCKS = 32  # of 128 codes, to a block of that launch
_BARRIER_BYTES = 16  # of a stage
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
    """The ring has the stages of x, then the weight's slots. After it come any totals of slices, and the barriers."""
    halves, sums, sum_bytes = 1 if shape.in_fp8 else 2, tile.rows // 2, 4 * 2 * tile.columns
    stages, ring_bytes = halves * tile.stages, shape.ring_bytes(tile)
    weight_slots = blocks(tile.stages, 2)
    scales_sums = shape.in_fp8 or shape.partial_sums > 0
    spare_registers = _REGISTERS - _LOOP_REGISTERS - sums - scales_sums * min(sums, _SCALING_REGISTERS)
    kept = max(0, min(sums, spare_registers))
    room = SHARED_KIB[site.target] * 1024 - ring_bytes - stages * _BARRIER_BYTES
    shared = min(sums - kept, room // sum_bytes // 4 * 4) if shape.slices > 1 else 0
    barriers_at = max(ring_bytes + shared * sum_bytes, 4 * tile.rows * (tile.columns + _SUM_PADDING))
    return {
        "by_warpgroups": True,
        "ring_stages": stages,
        "ahead": blocks(stages, 2),
        "scale_words": shape.scale_bytes(SCALED_DEPTH) // 4 if "scales" in site else 0,
        "weight_slots": weight_slots,
        "weight_bytes": (ring_bytes - stages * 128 * tile.rows) // weight_slots,
        "ring_bytes": ring_bytes,
        "kept_sums": kept,
        "shared_sums": shared,
        "sum_stride": tile.columns + _SUM_PADDING,
        "barriers_at": barriers_at,
        "own_shared_bytes": barriers_at + stages * _BARRIER_BYTES,
        "lends_shared": True,
    }
