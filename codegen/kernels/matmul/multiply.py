"""What the matmuls of dense weights and of experts share: the choice of a tile, and the constants of `multiply.j2`."""

import math
from collections.abc import Mapping
from dataclasses import replace

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.kernels.matmul.matrices import layout_of, matrix_constants, matrix_shape
from recipec.codegen.kernels.matmul.pipeline import pipeline_constants
from recipec.codegen.kernels.matmul.warpgroups import rescale_codes, warpgroup_constants
from recipec.codegen.site import Site, blocks
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import SCALED_DEPTH, TALL_ROWS, Matmul, MatmulTile
from recipec.ops.matmul import fp8_inputs, fused
from recipec.schema.buffers import ITEM_BYTES, Buffer
from recipec.schema.errors import RecipeError
from recipec.schema.layouts import LAYOUTS, tile_height
from recipec.schema.program import Op
from recipec.schema.targets import capability

_ORDER_ROWS = 32
_GATHER_COLUMNS = 1024
_LEAST_PIECE = 2048  # columns of a row that is rounded: 16 to a thread
_WARP_GROUP_MMA = (9, 10)  # the major capabilities whose tall tiles do not use mma.sync
# Columns of x that a thread of a quad loads together. Fewer would split a sector between two requests to L2, and more
# would meet in a bank of shared memory.
_SHARE = 16
_LINE_WORDS = 32  # of codes, which are loaded in whole lines: half lines reach L2 as twice the requests


def matmul_of(op: Op, buffers: Mapping[str, Buffer]) -> Matmul:
    """Of a `linear` or an `expert_linear`, given its buffers by parameter."""
    site = Site(op, op.name, "", dict(buffers), {})
    (rows, inputs), layout = matrix_shape(site), layout_of(site)
    assert layout == LAYOUTS[layout].for_matmuls
    if inputs % (multiple := LAYOUTS[layout].input_multiple):
        name = buffers["weight"].name
        raise RecipeError(
            f"{name} has {inputs} columns, and a GPU needs a multiple of {multiple} in the {layout} layout"
        )
    x, scales = buffers["x"], buffers.get("scales")
    aligned = x.dtype == "bfloat16" and inputs % 32 == x.shape[1] // int(op.attributes.get("sections", 1)) % 8 == 0
    aligned &= not scales or scales.shape[1] * ITEM_BYTES[scales.dtype] % 4 == 0
    if "chosen" not in buffers:
        whole = "sections" not in op.attributes and (x.shape[1] == inputs or "order" in buffers)
        in_fp8 = bool(op.attributes.get("in_fp8"))
        return Matmul(site["x"][0], rows, inputs, layout, aligned=aligned, whole_rows=whole, in_fp8=in_fp8)
    (capacity, picks), experts = site["chosen"], int(op.attributes["experts"])
    grouped, routes = "members" in buffers, "logits" in buffers
    return Matmul(capacity, rows // experts, inputs, layout, experts, picks, grouped, aligned, routes=routes)


def tile_of(site: Site, shape: Matmul) -> MatmulTile:
    return tiles.matmul_tile(site.target, site.buffers["x"].dtype, shape)


def folded_into(site: Site) -> list[fused.Fused]:
    return fused.asked_for({**site.buffers, **site.op.attributes})


def launch_matmul(
    site: Site, shape: Matmul, tile: MatmulTile, grid: list[int], early: list[str], own: Constants
) -> None:
    """Launches the template that is named after the op. Before the PDL wait, it reads `early` and its weight.

    A tall tile of a quantized weight gets a launch before it that rounds its inputs, or orders any that need it.
    """
    dtype, layout, tall = site.buffers["x"].dtype, LAYOUTS[shape.layout], tile.rows >= TALL_ROWS
    wgmma = tall and dtype != "float32" and capability(site.target) // 10 in _WARP_GROUP_MMA
    inputs = site["x"][1] // int(site.op.attributes.get("sections", 1))  # without a weight's padding
    input_rows, regrouped = math.prod(site["x"]) // inputs, 1 if wgmma else layout.regrouped
    floats = layout.quantized and not layout.integer
    constants = matrix_constants(site) | _output_constants(site, shape, tile)
    constants |= _step_constants(shape, tile, regrouped) | {
        "dtype": dtype,
        "inputs": inputs,
        "row_items": site["weight"][1],
        "padded_inputs": shape.inputs,
        "integer": layout.integer,
        "in_fp8": shape.in_fp8,
        "inputs_per_row": input_rows // shape.rows,
        "weight_policy": ', eviction_policy="evict_first"' if shape.rows <= tile.rows else "",  # it is read once
        "reorders": floats and not tall,
        "byte_scales": floats and not layout.float_scales,
        "block_scaled": layout.float_scales and "scales" in site,
    }
    if layout.integer:
        constants |= _integer_constants(site, shape)
    if by_warpgroups := shape.by_warpgroups(tile, site.target):
        rescale_codes(site, shape, constants)
    if shape.in_fp8:
        _round_inputs(site, shape, constants)
    elif "order" in site:
        gathered = input_rows if shape.experts == 0 else shape.rows * shape.picks
        site.reserve("ordered", (gathered, shape.inputs), dtype)
        grid_of_rows = [gathered, blocks(shape.inputs, _GATHER_COLUMNS)]
        site.launch("gather_inputs", grid_of_rows, constants, block=_GATHER_COLUMNS, copies=gathered // shape.rows)
    elif site.attribute("x_run"):
        assert by_warpgroups
    elif tall and floats:
        steps = blocks(shape.inputs, SCALED_DEPTH)
        constants["ordered_columns"] = steps * SCALED_DEPTH
        site.reserve("ordered", (input_rows, steps * SCALED_DEPTH), dtype)
        ordering = _step_constants(shape, replace(tile, rows=_ORDER_ROWS), regrouped)
        site.launch("order_inputs", [blocks(input_rows, _ORDER_ROWS), steps], constants, ordering)
    site.launch(
        site.op.name,
        grid,
        constants,
        pipeline_constants(site, shape, tile) if shape.pipelines(tile) else {"pipelined": False},
        warpgroup_constants(site, shape, tile) if by_warpgroups else {"by_warpgroups": False},
        own,
        warps=power_of_two(tile.warps),
        stages=tile.stages,
        contract=False,  # whether an epilogue is contracted could differ from tile to tile
        wgmma=shape.allows_wgmma(tile),
        spread=bool(tile.spread),
        early=[] if shape.grouped else ["count", "weight", *site.given("scales"), *early],  # grouped ones wait first
    )


def _round_inputs(site: Site, shape: Matmul, constants: Constants) -> None:
    """A block holds its whole row in registers, as a few pieces whose sizes are powers of two."""
    columns = constants["ordered_columns"] = blocks(shape.inputs, fp8_inputs.BLOCK) * fp8_inputs.BLOCK
    site.reserve("rounded", (shape.rows, columns), "float32" if constants["dtype"] == "float32" else "uint8")
    site.reserve("row_scales", (shape.rows,), "float32")
    pieces: list[int] = []  # the first column and the size of each
    first = 0
    while first < columns:
        size = max(_LEAST_PIECE, power_of_two(columns - first + 1) // 2)
        pieces += [first, size]
        first += size
    bits = {name.lower(): getattr(fp8_inputs, name) for name in ("LEAST_PEAK", "EXPONENT_BITS", "PAST_LARGEST")}
    site.launch("round_inputs", [shape.rows], constants, bits, pieces=tuple(pieces))


def _integer_constants(site: Site, shape: Matmul) -> Constants:
    """For `integers.j2`."""
    layout = LAYOUTS[shape.layout]
    fields = ("block_groups", "block_words", "first_scale_byte", "scale_bytes", "has_zeros")
    return {name: getattr(layout, name) for name in fields} | {"height": tile_height(site["weight"][0])}


def _output_constants(site: Site, shape: Matmul, tile: MatmulTile) -> Constants:
    """`outputs` counts the weight's rows, of one section or expert, and `columns` what the epilogues leave of them."""
    folded, outputs = folded_into(site), shape.outputs // int(site.op.attributes.get("sections", 1))
    narrowing = math.prod(own.narrowing for own in folded)
    columns, out_tile = outputs // narrowing, power_of_two(tile.columns) // narrowing
    return {name: site.attribute(name) for own in folded for name in own.parameters if name not in site} | {
        "folded": tuple(own.name for own in folded),
        "outputs": outputs,
        "columns": columns,
        "out_tile": out_tile,
        "out_stride": tile.columns // narrowing,
        "ragged_columns": columns % out_tile > 0 or power_of_two(tile.columns) > tile.columns,
    }


def _step_constants(shape: Matmul, tile: MatmulTile, regrouped: int) -> Constants:
    """The sizes of one step along K and, for a quantized weight, the shapes by which both operands reach the dot."""
    layout, rows, columns, depth = LAYOUTS[shape.layout], tile.rows, power_of_two(tile.columns), tile.depth
    slice_depth = shape.inputs // shape.slices
    constants: Constants = {"tile_rows": rows, "tile_columns": columns, "tile_depth": depth, "tile_stages": tile.stages}
    constants["column_stride"] = tile.columns
    constants |= {"slices": shape.slices, "slice_depth": slice_depth, "ragged": slice_depth % depth > 0}
    if not layout.quantized or layout.integer:
        return constants
    for name, outer in (("x", rows), ("weight", columns)):
        groups = outer * depth // 16 // regrouped
        constants[f"{name}_regrouped"] = (groups, regrouped, 8, 2) if regrouped > 1 else None
        constants[f"{name}_shape"] = (outer, depth)
    per_word, run = 4 * layout.item_columns, layout.run
    segments, piece_words = depth // (4 * _SHARE), min(_LINE_WORDS, depth // per_word)
    pieces = depth // per_word // piece_words
    return constants | {
        "run": run,
        "share": _SHARE,
        "run_shares": run // _SHARE,
        "segments": segments,  # of a row of x in one step, each with a share for every thread of a quad
        "x_lines": segments * rows,
        "x_loaded": (segments, rows, 4, _SHARE // 8, 4, 2),
        "per_word": per_word,
        "row_words": shape.inputs // per_word,
        "piece_words": piece_words,
        "pieces": pieces,  # of a row of codes in one step
        "step_scales": columns * depth // layout.scale_columns,
        "weight_by_thread": (columns * depth // (4 * run), 4, run // 2, 2),
    }
