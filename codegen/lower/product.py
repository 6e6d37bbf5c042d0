"""Lowers the product. Every tile walks K from start to end in one accumulator, so all tiles give a row equal bits."""

import math

from recipec.codegen import tiles
from recipec.codegen.site import Site, blocks, has_dependent_launch, lowers
from recipec.ops import product
from recipec.schema.buffers import ITEM_BYTES

_ROW_TILE_GROUP = 16  # row tiles that run side by side, so that their inputs stay in L2 while the weight streams by
_SUMS_IN_PRODUCT = 32  # rows; a taller tile has no registers for the partial sums of squares
_SUM_ROWS = 16


@lowers(product.linear)
def linear(site: Site) -> None:
    capacity, (outputs, inputs), dtype = site["x"][0], site["weight"], site.buffers["weight"].dtype
    tile = tiles.product_tile(site.target, dtype, capacity, outputs, inputs)
    groups, square_rows = 0, 0
    if "squares" in site.buffers:
        groups, square_rows = site["squares"]
        if tile.rows > _SUMS_IN_PRODUCT:
            site.reserve("totals", (square_rows,), "float32")
            grid = [square_rows // _SUM_ROWS]
            site.launch("sum_squares", grid, groups=groups, square_rows=square_rows, block=_SUM_ROWS)
    if "out_squares" in site.buffers:
        square_rows = site["out_squares"][1]
    row_tiles = blocks(capacity, tile.rows)
    group = math.gcd(row_tiles, _ROW_TILE_GROUP) if row_tiles > _ROW_TILE_GROUP else row_tiles
    row_bytes = inputs * ITEM_BYTES[dtype]
    prefetch = tile.prefetch if has_dependent_launch(site.target) and tile.prefetch <= row_bytes else 0
    site.launch(
        "linear",
        [group, blocks(outputs, tile.columns), row_tiles // group],
        warps=tile.warps,
        stages=tile.stages,
        contract=False,  # whether an epilogue is contracted could differ from tile to tile
        early=["count", "weight"],
        dtype=dtype,
        outputs=outputs,
        inputs=inputs,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        tile_depth=tile.depth,
        streamed=row_tiles == 1,
        prefetch_lines=prefetch // tiles.LINE_BYTES,
        line=tiles.LINE_BYTES // ITEM_BYTES[dtype],
        gated=site.op.attributes.get("gated", False),
        eps=site.op.attributes.get("eps"),
        groups=groups,
        square_rows=square_rows,
        square_group=product.SQUARE_GROUP,
    )
