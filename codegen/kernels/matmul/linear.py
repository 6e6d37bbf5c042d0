"""Lowers the matmul. Every tile of a weight walks K in the same order, so all of them give a row equal bits."""

from collections.abc import Callable
from dataclasses import replace

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.kernels.matmul.multiply import folded_into, launch_matmul, matmul_of, tile_of
from recipec.codegen.kernels.matmul.together import launch_together, part_of
from recipec.codegen.site import Site, blocks, has_pdl, lowers
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import LINE_BYTES, Matmul, MatmulTile
from recipec.ops.matmul import fused, pairs
from recipec.ops.matmul import linear as ops
from recipec.schema.buffers import ITEM_BYTES

_SHORT_ROWS = 32  # a taller tile has no registers to hide an epilogue's loads behind the loop, or to sum squares
_SQUARES_PER_THREAD = 128  # the same limit, for the blocks of a warp or two that quantized weights have
_HELD_SQUARES = 32  # that a thread can keep in registers throughout a pipelined loop, which then need not wait for them
_SUM_ROWS = 16
_FINISHED_BY_A_WARP = 512  # columns at a time, in a matmul's last block
_FINISHED_COLUMNS = 1024  # by a block of a launch of its own


def finish_norm(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    groups, rows = site["squares"]
    constants: Constants = {"groups": groups, "square_rows": rows, "loaded_groups": power_of_two(groups)}
    if groups == 1 and tile.rows > _SHORT_ROWS:
        # A load that does not occupy every thread is repeated in the dot's layout, with all that leads to it.
        constants["loaded_groups"] = max(2, 32 * tile.warps // tile.rows)
    per_thread = power_of_two(groups) * tile.rows / (32 * tile.warps)
    crowded = shape.weight_left and per_thread > _SQUARES_PER_THREAD
    constants["sums_meanwhile"] = shape.pipelines(tile) and per_thread > _HELD_SQUARES
    if groups > 1 and (tile.rows > _SHORT_ROWS or crowded):
        site.reserve("totals", (rows,), "float32")
        site.launch("sum_squares", [rows // _SUM_ROWS], constants, spread=True, tile_rows=_SUM_ROWS)
    return constants


def _start_norm(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    group = fused.SQUARE_GROUP
    constants: Constants = {"square_group": group, "tile_groups": tile.columns // group}
    return constants | ({"square_rows": site["out_squares"][1]} if "out_squares" in site else {})


def _add_normed(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    groups, names = blocks(shape.outputs, fused.SQUARE_GROUP), [own.name for own in folded_into(site)]
    site.reserve("row_squares", (shape.rows, groups), "float32")
    most = _FINISHED_BY_A_WARP * power_of_two(tile.warps) if "arrivals" in site else _FINISHED_COLUMNS
    return _start_norm(site, shape, tile) | {
        "folded": tuple(names[: names.index("add_normed") + 1]),
        "row_groups": groups,
        "finished_columns": min(most, power_of_two(groups) * fused.SQUARE_GROUP),
    }


def _add_experts(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    capacity, share_columns = site["shares"]
    return {"picks": site["routed"][0] // capacity, "share_columns": share_columns}


def _rope_store(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    _, kv_heads, _, size = site["cache"]
    heads: Constants = {"heads": site["out"][1] // size, "kv_heads": kv_heads, "size": size, "half": size // 2}
    return heads | {"tile_pairs": power_of_two(tile.columns) // 2, "stores_result": False}


# For the prologues and epilogues whose macros need more constants than their attributes.
_PREPARATIONS: dict[object, Callable[[Site, Matmul, MatmulTile], Constants]] = {
    fused.finish_norm: finish_norm,
    fused.add_experts: _add_experts,
    fused.add_normed: _add_normed,
    fused.start_norm: _start_norm,
    fused.rope_store: _rope_store,
}


@lowers(ops.linear)
def linear(site: Site) -> None:
    shape = matmul_of(site.op, site.buffers)
    _launch_linear(site, shape, tile_of(site, shape))


@lowers(pairs.linear_pair)
def linear_pair(site: Site) -> None:
    own = part_of(site, "linear", "")
    linear(own)
    launch_together(site, [own, side_linear(site, own.launches[-1].kernel.warps if own.launches else 4)])


def side_linear(site: Site, warps: int) -> Site:
    """Lowers an op's second matmul, if it can with this many warps to a block."""
    side = part_of(site, "linear", pairs.SIDE)
    shape = matmul_of(side.op, side.buffers)
    tile = tile_of(side, shape)
    resized = replace(tile, warps=warps, columns=max(fused.SQUARE_GROUP, tile.columns * warps // tile.warps))
    _launch_linear(side, shape, resized if shape.suits(resized) and shape.fits(resized, site.target) else tile)
    return side


def _prefetch_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    item_bytes = ITEM_BYTES[site.buffers["weight"].dtype]
    wanted = has_pdl(site.target) and not shape.weight_left and tile.prefetch <= shape.inputs * item_bytes
    return {"prefetch_lines": wanted * tile.prefetch // LINE_BYTES, "line": LINE_BYTES // item_bytes}


def _launch_linear(site: Site, shape: Matmul, tile: MatmulTile) -> None:
    sections = int(site.op.attributes.get("sections", 1))
    row_tiles, section_tiles = blocks(shape.rows, tile.rows), blocks(shape.outputs // sections, tile.columns)
    constants: Constants = {
        "sections": sections,
        "section_tiles": section_tiles,
        "weight_left": shape.weight_left,
        "short": tile.rows <= _SHORT_ROWS,
        "out_columns": site["out"][1],
        "first_column": site.attribute("first_column"),
        "stores_result": True,
        **_prefetch_constants(site, shape, tile),
    }
    for own in folded_into(site):
        if prepare := _PREPARATIONS.get(own.function):
            constants |= prepare(site, shape, tile)
    group = tiles.rows_abreast(site.target, shape, tile)
    grid = [group, sections * section_tiles, row_tiles // group]
    launch_matmul(site, shape, tile, grid, site.given("rows", "page_table"), constants)
    if "post_norm" in site and "arrivals" not in site:
        grid = [shape.rows, blocks(shape.outputs, _FINISHED_COLUMNS)]
        site.launch("finish_rows", grid, constants, contract=False, attributes=["post_eps"], columns=shape.outputs)


@lowers(ops.linear_by_head)
def linear_by_head(site: Site) -> None:
    (capacity, stride), dtype = site["x"], site.buffers["x"].dtype
    heads, transposed = int(site.op.attributes["heads"]), bool(site.op.attributes["transposed"])
    outputs, inputs = site["out"][1] // heads, site["weight"][0] // heads if transposed else site["weight"][1]
    tile = tiles.head_tile(dtype, capacity, inputs)
    site.launch(
        "linear_by_head",
        [blocks(outputs, tile.columns), heads, blocks(capacity, tile.rows)],
        warps=tile.warps,
        stages=tile.stages,
        spread=bool(tile.spread),
        early=["count", "weight"],
        attributes=["first_input"],
        dtype=dtype,
        heads=heads,
        inputs=inputs,
        outputs=outputs,
        stride=stride,
        transposed=transposed,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        tile_depth=tile.depth,
        prefetches=bool(tile.prefetch) and has_pdl(site.target),
        line=LINE_BYTES // ITEM_BYTES[dtype],
    )
