"""Lowers the mixture of experts. Whichever op takes it, a pair goes through the same loop and gets the same bits."""

import math
from dataclasses import replace

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.kernels.matmul.linear import finish_norm, side_linear
from recipec.codegen.kernels.matmul.multiply import launch_matmul, matmul_of, tile_of
from recipec.codegen.kernels.matmul.together import launch_together, part_of
from recipec.codegen.site import Site, blocks, has_pdl, lowers
from recipec.codegen.tuning.matmuls import TALL_ROWS, Matmul, MatmulTile
from recipec.ops import moe
from recipec.ops.matmul import fused
from recipec.schema.targets import MULTIPROCESSORS, SHARED_KIB

_SORT_BLOCK = 2048  # pairs
_SUMMED_COLUMNS = 256  # by a block of `sum_experts`
_SUMMED_ROWS = 8  # the same, in a prompt: their sums of squares then fill a sector
_DOT_ROWS = 8  # of x, in one instruction of the pipelined loop
_ROUTED = ("logits", "count", "chosen", "shares", "arrivals", "preference", "expert_scales")  # by `route.j2`


@lowers(moe.route)
def route(site: Site) -> None:
    _launch_route(site, warps=1, publishes=False)


def _launch_route(site: Site, warps: int, publishes: bool) -> None:
    site.launch(
        "route",
        [site["chosen"][0]],
        _routing_constants(site),
        warps=warps,
        contract=False,  # as in the matmuls that choose experts for themselves
        wgmma=False,
        early=["count", *site.given("bias", "preference")],
        attributes=["scale", "logit_scale", "renormalized"],
        least_total=moe.LEAST_TOTAL,
        publishes=publishes,
        counters=site["arrivals"][0] if "arrivals" in site else None,
    )


def _routing_constants(site: Site) -> Constants:
    capacity, picks = site["chosen"]
    return {
        "capacity": capacity,
        "picks": picks,
        "experts": site.attribute("experts"),
        "scoring": site.attribute("scoring"),
        "logit_columns": site["logits"][1],
        "share_columns": site["shares"][1],
    }


@lowers(moe.sort_pairs)
def sort_pairs(site: Site) -> None:
    capacity, picks = site["chosen"]
    block = min(_SORT_BLOCK, power_of_two(capacity * picks))
    site.launch("sort_pairs", site["sizes"], capacity=capacity, picks=picks, block=block)


@lowers(moe.expert_linear)
def expert_linear(site: Site) -> None:
    shape = matmul_of(site.op, site.buffers)
    # Right after the routing, it can do nothing early, but it can still start early.
    waits_first = not shape.grouped and not site.is_settled("chosen")
    tile = tile_of(site, shape)
    pairs, column_tiles = shape.rows * shape.picks, blocks(shape.outputs, tile.columns)
    # Each expert's last tile may hold a single pair.
    row_tiles = min(pairs, (pairs + shape.experts * (tile.rows - 1)) // tile.rows)
    grid = [column_tiles, row_tiles] if shape.grouped else [pairs, column_tiles]
    constants: Constants = {"experts": shape.experts, "picks": shape.picks, "capacity": shape.rows}
    constants |= finish_norm(site, shape, tile) if "squares" in site else {}
    launch_matmul(site, shape, tile, grid, [] if waits_first else ["chosen"], constants | {"waits_first": waits_first})


@lowers(moe.sum_experts)
def sum_experts(site: Site) -> None:
    (capacity, columns), picks = site["out"], site["shares"][1]
    rows, width = (
        1 if capacity <= TALL_ROWS else _SUMMED_ROWS,
        min(_SUMMED_COLUMNS, max(fused.SQUARE_GROUP, power_of_two(columns))),
    )
    site.launch(
        "sum_experts",
        [blocks(capacity, rows), blocks(columns, width)],
        _result_constants(site, width),
        warps=min(4, rows),
        contract=False,  # as in `multiply_and_sum`
        early=["count"],
        picks=picks,
        share_columns=picks,
        tile_rows=rows,
    )


def _result_constants(site: Site, width: int) -> Constants:
    """For the epilogues of a mixture's sum, of which a block has so many columns."""
    columns, group = site["out"][1], fused.SQUARE_GROUP
    return {
        "columns": columns,
        "out_tile": width,
        "ragged_columns": columns % width > 0,
        "square_group": group,
        "tile_groups": width // group,
        "square_rows": site["out_squares"][1] if "out_squares" in site else None,
    }


@lowers(moe.route_and_multiply)
def route_and_multiply(site: Site) -> None:
    """The blocks that multiply choose their own experts. Others publish the routing, and run any second matmul."""
    own = part_of(site, site.op.name, "")
    shape = matmul_of(own.op, own.buffers)
    tile = tile_of(own, shape)
    tile = replace(tile, rows=max(tile.rows, power_of_two(shape.rows)))
    grid = [shape.rows * shape.picks, blocks(shape.outputs, tile.columns)]
    constants = _routing_constants(own) | (finish_norm(own, shape, tile) if "squares" in site else {})
    constants["last_barrier"] = last_barrier = _spreading_barrier(site.target, math.prod(grid))
    tile = replace(tile, spread=0) if last_barrier else tile
    launch_matmul(own, shape, tile, grid, own.given("preference"), constants)
    routing = replace(part_of(site, "route", ""), buffers={name: site.buffers[name] for name in site.given(*_ROUTED)})
    _launch_route(routing, tile.warps, publishes=has_pdl(site.target))
    site.published.add(site.buffers["chosen"].name)
    launch_together(site, [own, routing, *([side_linear(site, tile.warps)] if "side_x" in site else [])])


def _spreading_barrier(target: str, count: int) -> int | None:
    """A barrier whose use spreads so many blocks evenly, and leaves the shared memory to the next launch's weights.

    A block takes all barriers up to its last, and on sm_90 a multiprocessor has 64. So four blocks of 13 fit.
    """
    return 12 if target == "sm_90" and count <= 3.5 * MULTIPROCESSORS[target] else None


@lowers(moe.multiply_and_sum)
def multiply_and_sum(site: Site) -> None:
    shape = matmul_of(site.op, site.buffers)
    site.reserve("routed", (shape.rows * shape.picks, shape.outputs), site.buffers["out"].dtype)
    tile = tile_of(site, shape)
    whole = _tile_of_all_picks(shape, tile, site.target)
    width = fused.SQUARE_GROUP if whole else tile.columns
    grid = [shape.rows * (1 if whole else shape.picks), blocks(shape.outputs, width)]
    constants: Constants = {"capacity": shape.rows, "picks": shape.picks, "share_columns": site["shares"][1]}
    constants |= _result_constants(site, width) | {"folded": (), "holds_row": bool(whole)}
    launch_matmul(site, shape, whole or tile, grid, ["chosen"], constants)


def _tile_of_all_picks(shape: Matmul, tile: MatmulTile, target: str) -> MatmulTile | None:
    """It pays if a row's pairs fill the dot, its blocks make one wave, and several of them fit a multiprocessor."""
    tile = replace(tile, rows=shape.picks, columns=shape.picks * fused.SQUARE_GROUP, warps=4, stages=2, spread=1)
    if not shape.pipelined or shape.picks != _DOT_ROWS or shape.outputs > fused.SQUARE_GROUP * MULTIPROCESSORS[target]:
        return None
    if 4 * tile.stages * shape.stage_bytes(tile) > SHARED_KIB[target] * 1024:
        return None
    return replace(tile, warps=shape.picks, stages=3) if shape.rows <= 2 else tile  # so few blocks have more room
