"""The constants of `warpgroups.j2`, which lay out its shared memory."""

from recipec.codegen.kernel import Constants
from recipec.codegen.site import Site
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.tiles import Matmul, MatmulTile
from recipec.schema.targets import SHARED_KIB

_BARRIER_BYTES = 16  # of a stage
_SUM_PADDING = 4  # words of a row
# Registers of a thread that the loop needs beside its sums, and any sums of a group that it scales.
_LOOP_REGISTERS, _SCALING_REGISTERS = 76, 64
_REGISTERS = 252  # of the 255 that a thread may have, in fours


def warpgroup_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    """The ring has the stages of x, then those of the weight. After it come any totals of slices, and the barriers."""
    halves, sums, sum_bytes = 1 if shape.in_fp8 else 2, tile.rows // 2, 4 * 2 * tile.columns
    stages, ring_bytes = halves * tile.stages, tile.stages * shape.warpgroup_stage_bytes(tile)
    scales_sums = shape.in_fp8 or shape.partial_sums > 0
    spare_registers = _REGISTERS - _LOOP_REGISTERS - sums - scales_sums * min(sums, _SCALING_REGISTERS)
    kept = max(0, min(sums, spare_registers))
    room = SHARED_KIB[site.target] * 1024 - ring_bytes - stages * _BARRIER_BYTES
    shared = min(sums - kept, room // sum_bytes // 4 * 4) if shape.slices > 1 else 0
    barriers_at = max(ring_bytes + shared * sum_bytes, 4 * tile.rows * (tile.columns + _SUM_PADDING))
    return {
        "by_warpgroups": True,
        "ring_stages": stages,
        "scale_words": shape.scale_bytes(tiles.SCALED_DEPTH) // 4 if "scales" in site else 0,
        "weight_bytes": ring_bytes // stages - 128 * tile.rows,
        "ring_bytes": ring_bytes,
        "kept_sums": kept,
        "shared_sums": shared,
        "sum_stride": tile.columns + _SUM_PADDING,
        "barriers_at": barriers_at,
        "own_shared_bytes": barriers_at + stages * _BARRIER_BYTES,
        "lends_shared": True,
    }
