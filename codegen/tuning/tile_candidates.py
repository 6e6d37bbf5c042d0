"""The tiles that are worth measuring for a matmul."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import TALL_ROWS, Matmul, MatmulTile


def candidates(matmul: Matmul, target: str) -> Iterator[MatmulTile]:
    """All of them give a row the bits that the default tile does."""
    default = tiles.matmul_tile(target, "bfloat16", matmul)
    for tile in _left_tiles(matmul, default) if matmul.weight_left else _plain_tiles(matmul.rows):
        if matmul.suits(tile) and matmul.fits(tile, target):
            yield tile


def _plain_tiles(rows: int) -> list[MatmulTile]:
    shapes: Iterator[tuple[int, ...]]
    if rows <= 64:
        shapes = itertools.product([64], [16, 32, 64, 128], [128, 256, 512], [2, 4], [3, 4, 5, 6])
        return [replace(MatmulTile(*shape), prefetch=1024, spread=1) for shape in shapes if shape[1] * shape[2] >= 4096]
    shapes = itertools.product([64, 128, 256], [32, 64, 128, 256], [64, 128], [4, 8], [3, 4, 5])
    found = [MatmulTile(*shape) for shape in shapes if shape[0] <= rows]
    found = [tile for tile in found if 512 <= tile.rows * tile.columns / tile.warps <= 4096]
    return [tile for tile in found if rows < 1024 or tile.rows * tile.columns >= 128 * 128]


def _left_tiles(matmul: Matmul, default: MatmulTile) -> list[MatmulTile]:
    if default.rows >= TALL_ROWS:
        heights = sorted({max(TALL_ROWS, default.rows // 2), default.rows, min(256, 2 * default.rows)})
        shapes = itertools.product(heights, [64, 128], [default.depth], [4, 8], [2, 3, 4, 5])
        return [MatmulTile(*shape) for shape in shapes if shape[0] * shape[1] / shape[3] <= 4096]
    stages = [2, 3, 4, 5] if matmul.pipelined else [3, 4, 6]
    shapes = itertools.product([default.rows], [16, 32, 64, 128], [128, 256, 512], [1, 2, 4, 8], stages)
    found = [replace(MatmulTile(*shape), spread=1) for shape in shapes]
    found = [tile for tile in found if tile.columns * matmul.slices / tile.warps in (16, 32)]  # to a warp
    return [tile for tile in found if tile.depth <= matmul.inputs]
