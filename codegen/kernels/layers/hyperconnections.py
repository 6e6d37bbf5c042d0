"""Lowerings of the hyperconnections. A small round takes two launches for each: two matmuls, the first with the norm.

The down matmul is too thin to fill a GPU, so its inner dimension is cut into pieces, by the weight's shape alone.
A stream is a bulk and a rest, both powers of two, and a piece is a share of each, with one accumulator.
A stream's pieces are added in order to make a part, and then so are the parts.
The kernels for few rows and for many both keep that order, so they give a row equal bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipec.codegen.kernel import Constant, Constants, power_of_two
from recipec.codegen.kernels.layers.elementwise import COLUMN_BLOCK, norm_warps
from recipec.codegen.site import Site, blocks, lowers
from recipec.ops.layers import hyperconnections as ops
from recipec.schema.buffers import ITEM_BYTES
from recipec.schema.targets import MULTIPROCESSORS, SHARED_KIB


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    warps: int
    stages: int = 1


_PIECES = 8  # to a stream
_DEPTH = 64  # of one step along a piece, or along the rank

_FEW_ROWS = 32
_SELF_NORMED_ROWS = 2  # past these, a launch that norms the streams once is quicker than every block doing so
_SELF_SUMMED_ROWS = 8  # and past these, one that sums the parts
_EAGER_ROWS = 8  # up to here, a launch that waits on a multiprocessor is in nobody's way
_HELD_BYTES = 80 * 1024  # of weights, at most, that a block for few rows holds while it waits
_FEW_DOWN = _Tile(8, 16, warps=_PIECES)  # or half as many columns, if they are too long to hold
_FEW_UP = _Tile(8, 32, warps=2)
# Given no limit, ptxas saves registers by loading a block's held weights one after the other.
_HOLDING_REGISTERS = {"mix_down_few": 192, "mix_up": 128}
_TALL_ROWS = 1024  # from here on, tall tiles fill the GPU
_SHORT_DOWN, _TALL_DOWN = _Tile(64, 64, warps=4, stages=4), _Tile(128, 128, warps=8, stages=4)
_THIN_DOWNS = [_Tile(64, columns, warps=4, stages=8) for columns in (16, 32, 64)]  # for one block to a multiprocessor
_SHORT_UP, _TALL_UP = _Tile(64, 64, warps=4, stages=3), _Tile(128, 128, warps=8, stages=3)
_FLOAT32_TILE = _Tile(64, 64, warps=8, stages=1)  # for comparisons, not for speed
_LINE_ELEMENTS = 2048  # in a block of whole streams, unless one stream is longer
_LINE_ELEMENTS_PER_WARP = 512
_MHC_ROWS = 16
_MHC_COLUMNS = 64  # of each stream
_MHC_COLUMNS_PER_WARP = 1024


@lowers(ops.join_rows, ops.split_streams, ops.spread_rows, ops.average_streams)
def arrange_streams(site: Site) -> None:
    (capacity, x_columns), (out_rows, out_columns) = site["x"], site["out"]
    columns = out_columns * out_rows // capacity
    if site.given("x_norm", "y_norm"):
        block = power_of_two(max(x_columns, columns - x_columns))
        sizes: Constants = {"columns": columns, "x_columns": x_columns, "block": block}
        site.launch("join_norms", [capacity, 2], sizes, warps=norm_warps(block), attributes=["blank", "eps"])
        return
    site.launch(
        "arrange_streams",
        [capacity, blocks(columns, COLUMN_BLOCK)],
        attributes=["blank"],
        operation=site.op.name,
        columns=columns,
        x_columns=x_columns,
        streams=out_rows // capacity,
        block=COLUMN_BLOCK,
    )


@lowers(ops.inject)
def inject(site: Site) -> None:
    launch_by_stream(site, "norm_streams", site["gains"][1], early=[])


@lowers(ops.norm_streams)
def norm_streams(site: Site) -> None:
    launch_by_stream(site, "norm_streams", int(site.op.attributes["streams"]), ["weight"], site["x"][0] <= _EAGER_ROWS)


def launch_by_stream(
    site: Site, template: str, stream_count: int, early: Sequence[str], eager: bool = False, **constants: Constant
) -> None:
    """For a kernel that starts with `open_streams`, over the residual `x`."""
    capacity, hidden = site["x"][0], site["x"][1] // stream_count
    block = power_of_two(hidden)
    lines = max(1, _LINE_ELEMENTS // block)
    site.launch(
        template,
        [blocks(capacity * stream_count, lines)],
        constants,
        warps=min(16, lines * block // _LINE_ELEMENTS_PER_WARP),
        contract=False,  # an injection rounds alike with and without the norm
        spread=eager,
        eager=eager,
        early=["count", *early],
        attributes=["eps"],
        streams=stream_count,
        hidden=hidden,
        block=block,
        lines=lines,
    )


@lowers(ops.norm_and_mix_streams)
def norm_and_mix_streams(site: Site) -> None:
    (capacity, hidden), (outputs, inputs), rank = site["out"], site["down"], site["up"][1]
    dtype, stream_count = site.buffers["down"].dtype, inputs // hidden
    bulk = max(16 * _PIECES, power_of_two(hidden + 1) // 2)
    depth = _step(bulk // _PIECES)
    rest = max(depth * _PIECES, power_of_two(hidden - bulk)) if hidden > bulk else 0
    down, up = _few_row_tiles(capacity, (bulk + rest) * ITEM_BYTES[dtype])
    held = max(down.columns * (bulk + rest), up.columns * rank) * ITEM_BYTES[dtype]
    few = dtype == "bfloat16" and capacity <= _FEW_ROWS and held <= _HELD_BYTES
    eager, norms = few and capacity <= _EAGER_ROWS, few and capacity <= _SELF_NORMED_ROWS
    down, up = (down, up) if few else _many_row_tiles(site, capacity, stream_count)
    part_columns = 16 * blocks(outputs, 16)
    # Weights that are fetched early delay the launch before, the more so the less evenly multiprocessors share them.
    even_share = blocks(outputs, MULTIPROCESSORS[site.target] // stream_count)
    own_columns = min(down.columns, even_share) if few else down.columns
    up = replace(up, columns=max(up.columns, power_of_two(stream_count)))

    def launch(template: str, grid: list[int], tile: _Tile, early: list[str], **constants: Constant) -> None:
        site.launch(
            template,
            grid,
            constants,
            warps=tile.warps,
            stages=tile.stages,
            contract=False,
            registers=_HOLDING_REGISTERS.get(template) if few else None,
            spread=eager or (few and template == "mix_up"),
            eager=eager,
            early=["count", *early] if few else ["count"],
            dtype=dtype,
            streams=stream_count,
            hidden=hidden,
            rank=rank,
            part_columns=part_columns,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
        )

    site.reserve("normed", site["x"], site.buffers["x"].dtype)
    site.reserve("parts", (capacity, stream_count, part_columns), "float32")
    if not norms:
        launch_by_stream(site, "norm_streams", stream_count, ["weight"], capacity <= _EAGER_ROWS)
    launch(
        "mix_down_few" if few else "mix_down_many",
        [blocks(outputs, own_columns), stream_count, 1 if few else blocks(capacity, down.rows)],
        down,
        early=["down", "weight"],
        eps=site.attribute("eps"),
        norms=norms,
        own_columns=own_columns,
        outputs=outputs,
        pieces=_PIECES,
        bulk=bulk,
        rest=rest,
        depth=depth,
    )
    if not few or capacity > _SELF_SUMMED_ROWS:
        site.reserve("low", (capacity, rank), dtype)
        launch("mix_sum", [capacity], _Tile(1, rank, warps=4), early=[])
    grid = [blocks(hidden * power_of_two(stream_count), up.columns), blocks(capacity, up.rows)]
    launch("mix_up", grid, up, early=["up"], depth=_step(rank), few=few)


def _step(length: int) -> int:
    return min(_DEPTH, max(16, power_of_two(length)))


def _few_row_tiles(capacity: int, stream_bytes: int) -> tuple[_Tile, _Tile]:
    rows, columns = power_of_two(capacity), _FEW_DOWN.columns // (1 + (_FEW_DOWN.columns * stream_bytes > _HELD_BYTES))
    return replace(_FEW_DOWN, rows=min(_FEW_DOWN.rows, rows), columns=columns), replace(_FEW_UP, rows=rows)


def _many_row_tiles(site: Site, capacity: int, stream_count: int) -> tuple[_Tile, _Tile]:
    if site.buffers["down"].dtype == "float32":
        return _FLOAT32_TILE, _FLOAT32_TILE
    down, up = (_TALL_DOWN, _TALL_UP) if capacity >= _TALL_ROWS else (_SHORT_DOWN, _SHORT_UP)
    room = MULTIPROCESSORS[site.target] // stream_count
    fitting = (own for own in _THIN_DOWNS if blocks(site["down"][0], own.columns) * blocks(capacity, own.rows) <= room)
    down = next(fitting, down)
    stages = SHARED_KIB[site.target] * 1024 // ((down.rows + down.columns) * _DEPTH * ITEM_BYTES["bfloat16"])
    return replace(down, stages=min(down.stages, stages)), up


@lowers(ops.collapse_streams)
def collapse_streams(site: Site) -> None:
    """mHC takes two launches, whose kernels are the same for any number of rows."""
    (capacity, hidden), (logits,) = site["out"], site["base"]
    splits, part_columns = blocks(hidden, _MHC_COLUMNS), max(16, power_of_two(logits + 1))
    site.reserve("parts", (capacity, splits, part_columns), "float32")
    shared: Constants = {
        "dtype": site.buffers["x"].dtype,
        "streams": site["next_gains"][1],
        "hidden": hidden,
        "logits": logits,
        "splits": splits,
        "part_columns": part_columns,
    }
    grid = [splits, blocks(capacity, _MHC_ROWS)]
    site.launch("mhc_logits", grid, shared, early=["count", "weight"], tile_rows=_MHC_ROWS, tile_columns=_MHC_COLUMNS)
    warps = min(16, blocks(power_of_two(hidden), _MHC_COLUMNS_PER_WARP))
    site.launch("collapse_streams", [capacity, 2], shared, dict(site.op.attributes), warps=warps, early=["count"])
