"""A matmul's tile: one that `recipec tune` measured, or else by a rule from the GPU's size."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from recipec.codegen.kernel import power_of_two
from recipec.codegen.tuning.matmuls import EPILOGUE_BYTES, LINE_BYTES, SCALED_DEPTH, TALL_ROWS, Matmul, MatmulTile
from recipec.codegen.tuning.tuned_tiles import read_tiles, tuned_table
from recipec.schema.buffers import DType
from recipec.schema.errors import RecipecError
from recipec.schema.layouts import LAYOUTS
from recipec.schema.targets import MULTIPROCESSORS, SHARED_KIB

# Bytes of a weight that a multiprocessor should have on their way, and the most stages to that end. With more, blocks
# no longer advance evenly, and the first step waits longer.
_IN_FLIGHT, _PLAIN_IN_FLIGHT = (28 << 10, 3), (64 << 10, 5)
# The speed of a multiprocessor with each tall tile, or with each of so many rows and columns, as on an H100.
_PLAIN_TILES = {
    MatmulTile(128, 256, 64, warps=8, stages=4): 1.0,
    MatmulTile(128, 128, 64, warps=8, stages=5): 0.9,
    MatmulTile(64, 128, 64, warps=4, stages=4): 0.65,
    MatmulTile(64, 64, 128, warps=4, stages=4): 0.45,
}
_QUANTIZED_SPEEDS = {(256, 128): 1.0, (128, 128): 0.85, (64, 128): 0.6, (64, 64): 0.45}


def matmul_tile(target: str, dtype: DType, matmul: Matmul) -> MatmulTile:
    rows, outputs, inputs, sms = matmul.rows, matmul.outputs, matmul.inputs, MULTIPROCESSORS[target]
    if dtype == "float32":
        return _float32_tile(matmul)
    if measured := measured_tiles(target).get(matmul.key):
        if not matmul.suits(measured):
            raise RecipecError(f"the tile for {matmul.key} would change a row's bits; delete {tuned_table(target)}")
        return measured
    if matmul.weight_left:
        return _fitted(target, matmul, (_expert_tile if matmul.experts else _left_tile)(matmul, target))
    tile = _quickest(matmul, _PLAIN_TILES, sms) if rows > TALL_ROWS else _one_row_of_tiles(outputs, sms)
    tile = replace(tile, depth=min(tile.depth, max(16, power_of_two(inputs))))
    while tile.stages * matmul.stage_bytes(tile) > SHARED_KIB[target] * 1024:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, depth=tile.depth // 2)
    return tile


def rows_abreast(target: str, matmul: Matmul, tile: MatmulTile) -> int:
    """How many tiles of rows run side by side, so that a wave's blocks together read the fewest bytes."""
    row_tiles, sms = -(-matmul.rows // tile.rows), MULTIPROCESSORS[target]
    x_bits, weight_bits = tile.rows * (8 if matmul.in_fp8 else 16), tile.columns * LAYOUTS[matmul.layout].bits
    counts = [count for count in range(1, row_tiles + 1) if row_tiles % count == 0]
    return min(counts, key=lambda count: count * x_bits + sms / count * weight_bits)


def head_tile(dtype: DType, rows: int, inputs: int) -> MatmulTile:
    """A matmul by head has small matrices. Any prefetch takes a block's whole share of one."""
    depth = max(16, min(power_of_two(inputs), 32 if dtype == "float32" else 64))
    if rows <= 32:
        return MatmulTile(16, 64, depth, warps=4, stages=4, prefetch=2 * inputs, spread=1)
    return MatmulTile(64, 64 if dtype == "float32" else 128, depth, warps=4, stages=3)


def _one_row_of_tiles(outputs: int, sms: int) -> MatmulTile:
    """Bound by memory, so a narrow matmul gets one wave, and every block as many bytes on their way as fit."""
    columns = min(64, max(16, power_of_two(-(-outputs // sms))))
    return MatmulTile(TALL_ROWS, columns, 128 if columns == 64 else 256, warps=4, stages=6, prefetch=1024)


def _quickest(matmul: Matmul, speeds: Mapping[MatmulTile, float], sms: int) -> MatmulTile:
    """Bound by arithmetic: a large tile is more efficient, and a small one leaves less of its last wave idle."""

    def cost(tile: MatmulTile) -> float:
        return -(-_blocks(matmul, tile.rows, tile.columns) // sms) * tile.rows * tile.columns / speeds[tile]

    return min(speeds, key=cost)


def _left_tile(matmul: Matmul, target: str) -> MatmulTile:
    rows, sms = matmul.rows, MULTIPROCESSORS[target]
    short = _fitted(target, matmul, _short_tile(matmul, min(32, power_of_two(rows)), target))
    if matmul.in_fp8 or rows > 4 * short.rows or (rows > 32 and _blocks(matmul, 64, 64) >= 0.9 * sms):
        return _quickest(matmul, _tall_speeds(matmul, target), sms)
    return short


def _tall_speeds(matmul: Matmul, target: str) -> Mapping[MatmulTile, float]:
    if matmul.has_warpgroup_loop(target):
        return {_warpgroup_tile(matmul, *size): speed for size, speed in _QUANTIZED_SPEEDS.items()}
    if not matmul.quantized:  # the total of its slices takes half of the registers
        return {tile: speed for tile, speed in _PLAIN_TILES.items() if tile.columns <= 128}
    sums = 1 + (matmul.slices > 1) + max(matmul.partial_sums, matmul.in_fp8)  # that a tile keeps in registers
    tallest = TALL_ROWS if matmul.integer else 256 // sums
    return {_tall_tile(matmul, *size): speed for size, speed in _QUANTIZED_SPEEDS.items() if size[0] <= tallest}


def _warpgroup_tile(matmul: Matmul, rows: int, columns: int) -> MatmulTile:
    """The tallest leaves shared memory to the total of its slices."""
    stages = 2 if rows == 256 and matmul.slices > 1 else 4
    return MatmulTile(rows, columns, SCALED_DEPTH, columns // 16, stages)


def _pipelined_tile(matmul: Matmul, rows: int, target: str) -> MatmulTile:
    """The first choice whose blocks all fit the GPU at once, which counts for more than any other virtue."""
    sms, room = MULTIPROCESSORS[target], SHARED_KIB[target] * 1024
    choices, last_resort = _pipelined_choices(matmul, rows, sms)

    def is_one_wave(tile: MatmulTile) -> bool:
        block_bytes = tile.stages * matmul.stage_bytes(tile) + EPILOGUE_BYTES
        return matmul.fits(tile, target) and _share(matmul, tile, sms) * block_bytes <= room

    return next(filter(is_one_wave, choices), last_resort)


def _share(matmul: Matmul, tile: MatmulTile, sms: int) -> int:
    """Of a pipelined matmul's blocks, to a multiprocessor."""
    return -(-matmul.fragments() * 16 // (matmul.slices * tile.columns * sms))


def _pipelined_choices(matmul: Matmul, rows: int, sms: int) -> tuple[list[MatmulTile], MatmulTile]:
    """Narrow blocks share the work out evenly. Past 8 rows, reading x bounds a warp, so it takes two fragments."""
    slices, load, is_dense = matmul.slices, matmul.fragments() / sms, not matmul.experts
    warp_columns = 32 if rows > 8 and load >= (8 if rows == 16 else 4) else 16
    has_short_runs = is_dense and not matmul.integer and matmul.code_bytes(SCALED_DEPTH) < LINE_BYTES
    wide_load = 4 if rows > 16 and has_short_runs else 8 if rows >= 8 else 16
    wide = 64 if load >= wide_load else 32 if load >= 4 or rows > 8 or matmul.quantized else 16
    columns = warp_columns if slices > 1 else wide
    wanted, most = _IN_FLIGHT if matmul.quantized else _PLAIN_IN_FLIGHT

    def wanted_stages(depth: int) -> int:
        return 1 + math.ceil(wanted / (load * 16 * matmul.code_bytes(depth)))

    def staged(depth: int) -> list[MatmulTile]:
        """From the stages that keep memory busy to the fewest."""
        tile = MatmulTile(rows, columns, depth, slices * columns // warp_columns, stages=2, spread=1)
        return [replace(tile, stages=count) for count in range(min(most, wanted_stages(depth)), 1, -1)]

    # A deep step reads longer runs of memory. With 32 rows of x it is too large, unless the runs are short.
    deep, shallow = staged(2 * SCALED_DEPTH), staged(SCALED_DEPTH)
    if matmul.inputs <= SCALED_DEPTH or (rows > 16 and matmul.quantized and not has_short_runs):
        deep = shallow
    choices = list(deep)
    first, deeper = deep[0], 2 * deep[0].depth
    if slices > 1 and rows >= max(8, matmul.rows) and 32 * sms < matmul.outputs <= 48 * sms:
        # Three warps to a slice give a multiprocessor one block, so that it reads x once.
        choices = [replace(first, columns=48, warps=3 * slices, stages=count) for count in (4, 3, 2)] + choices
    elif is_dense and matmul.quantized and wanted_stages(first.depth) > most and matmul.inputs > 4 * slices * deeper:
        choices = [replace(first, depth=deeper), *choices]  # its few warps would wait for each step
    elif is_dense and matmul.quantized and columns == 64 and warp_columns == 32:
        choices = [*choices, replace(deep[-1], columns=96, warps=3)]  # fewer blocks hold fewer copies of x
    if rows > 16 or not matmul.quantized:
        choices += [tile for tile in shallow if tile.stages > 2 or rows >= 8]
    return choices, deep[-1]


def _expert_tile(matmul: Matmul, target: str) -> MatmulTile:
    """Most experts have a row or two in a round. In a prompt, a short tile has room for half again their mean."""
    mean = matmul.rows * matmul.picks / matmul.experts
    rows = max(8, power_of_two(math.ceil(1.5 * mean))) if matmul.grouped else min(8, power_of_two(matmul.rows))
    if rows >= TALL_ROWS:
        return _tall_tile(matmul, 128 if mean > 96 and not matmul.partial_sums else TALL_ROWS, 128)
    tile = _short_tile(matmul, rows, target)
    if not matmul.routes or not matmul.pipelined or matmul.code_bytes(tile.depth) != LINE_BYTES:
        return tile
    deep = replace(tile, depth=2 * tile.depth, stages=2)  # as many bytes on their way, in longer runs
    share = _share(matmul, deep, MULTIPROCESSORS[target])
    one_wave = share * deep.stages * matmul.stage_bytes(deep) <= SHARED_KIB[target] * 1024
    return deep if one_wave and matmul.inputs >= deep.stages * deep.depth else tile


def _short_tile(matmul: Matmul, rows: int, target: str) -> MatmulTile:
    if matmul.pipelined:
        return _pipelined_tile(matmul, rows, target)
    return MatmulTile(max(8, rows), 64, SCALED_DEPTH, warps=4, stages=4)


def _tall_tile(matmul: Matmul, rows: int, columns: int) -> MatmulTile:
    if matmul.integer and matmul.partial_sums == 1:  # small blocks share a multiprocessor, and unpack in turn
        return MatmulTile(rows, columns, SCALED_DEPTH, warps=4, stages=3)
    plain = not matmul.quantized
    return MatmulTile(rows, columns, 64 if plain else SCALED_DEPTH, warps=columns // 16, stages=4 if plain else 3)


def _float32_tile(matmul: Matmul) -> MatmulTile:
    """These are for comparisons, not for speed: IEEE float32 does not use tensor cores."""
    if not matmul.weight_left:
        return MatmulTile(16 if matmul.rows <= 32 else 64, 64, 32, warps=4, stages=2)
    depth = SCALED_DEPTH if matmul.quantized else 32
    if matmul.rows > 32:
        return MatmulTile(TALL_ROWS, 32, depth, warps=4, stages=2)
    return MatmulTile(8, 16 if matmul.slices > 1 else 64, depth, warps=4, stages=2)


def _blocks(matmul: Matmul, rows: int, columns: int) -> int:
    return -(-matmul.rows // rows) * -(-matmul.outputs // columns)


def _fitted(target: str, matmul: Matmul, tile: MatmulTile) -> MatmulTile:
    while not matmul.fits(tile, target):
        if tile.stages > (2 if matmul.pipelines(tile) or matmul.by_warpgroups(tile, target) else 3):
            tile = replace(tile, stages=tile.stages - 1)
        elif tile.depth > (SCALED_DEPTH if matmul.quantized or matmul.pipelines(tile) else 32):
            tile = replace(tile, depth=tile.depth // 2)
        elif matmul.pipelines(tile) and matmul.slices > 1 and tile.columns > 16:  # rather than read the weight again
            tile = replace(tile, columns=16, warps=matmul.slices)
        else:
            tile = replace(tile, rows=tile.rows // 2)
    return tile


@functools.cache
def measured_tiles(target: str) -> dict[str, MatmulTile]:
    """Its keys are `Matmul.key`. The tuner changes this very dictionary to try a tile."""
    return {key: MatmulTile(*fields) for key, fields in read_tiles(target).items()}
