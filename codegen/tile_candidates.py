"""The tiles that are worth measuring for a product."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from recipec.codegen import tiles
from recipec.codegen.tiles import Product, ProductTile


def candidates(product: Product, target: str) -> Iterator[ProductTile]:
    """All of them give a row the bits that the default tile does."""
    default = tiles.product_tile(target, "bfloat16", product)
    for tile in _left_tiles(product, default) if product.weight_left else _plain_tiles(product.rows):
        if product.suits(tile) and product.fits(tile, target):
            yield tile


def _plain_tiles(rows: int) -> list[ProductTile]:
    shapes: Iterator[tuple[int, ...]]
    if rows <= 64:
        shapes = itertools.product([max(16, rows)], [16, 32, 64, 128], [128, 256, 512], [2, 4], [3, 4, 5, 6])
        return [
            replace(ProductTile(*shape), prefetch=1024, spread=1) for shape in shapes if shape[1] * shape[2] >= 4096
        ]
    shapes = itertools.product([64, 128, 256], [32, 64, 128, 256], [64, 128], [4, 8], [3, 4, 5])
    found = [ProductTile(*shape) for shape in shapes if shape[0] <= rows]
    found = [tile for tile in found if 512 <= tile.rows * tile.columns / tile.warps <= 4096]
    return [tile for tile in found if rows < 1024 or tile.rows * tile.columns >= 128 * 128]


def _left_tiles(product: Product, default: ProductTile) -> list[ProductTile]:
    if default.rows >= tiles.TALL_ROWS:
        heights = sorted({max(tiles.TALL_ROWS, default.rows // 2), default.rows, min(256, 2 * default.rows)})
        shapes = itertools.product(heights, [64, 128], [default.depth], [4, 8], [2, 3, 4])
        return [ProductTile(*shape) for shape in shapes if shape[0] * shape[1] / shape[3] <= 4096]
    shapes = itertools.product([default.rows], [16, 32, 64, 128], [128, 256, 512], [1, 2, 4, 8], [3, 4, 6])
    found = [replace(ProductTile(*shape), prefetch=default.prefetch, spread=1) for shape in shapes]
    # A warp takes 16 or 32 columns of one slice.
    found = [tile for tile in found if tile.columns * product.slices / tile.warps in (16, 32)]
    return [tile for tile in found if tile.depth <= product.inputs]
