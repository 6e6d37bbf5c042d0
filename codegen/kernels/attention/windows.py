"""Lowers window attention and what makes its entries. No kernel's arithmetic depends on the number of rows."""

import math
from dataclasses import asdict

from recipec.codegen.kernel import Constants, power_of_two
from recipec.codegen.kernels.attention.chosen import attend_chosen
from recipec.codegen.kernels.recurrent.rings import ring_constants
from recipec.codegen.site import Site, blocks, lowers
from recipec.codegen.tuning.attention_tiles import attends_in_one_launch, sparse_tile
from recipec.ops.attention import windows as ops
from recipec.ops.attention.rounding import ROUNDINGS
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.records import MAX_WIDTH
from recipec.schema.targets import SHARED_KIB

_ROPE_ELEMENTS = 1024  # to a block, unless one vector is longer
_TAIL = 64  # dimensions that a round's kernel can rotate
_LITTLE_SHARED_KIB = 99


@lowers(ops.rope_latents)
def rope_latents(site: Site) -> None:
    (capacity, columns), size = site["out"], int(site.op.attributes["size"])
    vectors = columns // size
    lines = min(power_of_two(vectors), max(1, _ROPE_ELEMENTS // power_of_two(size)))
    query_rank = site["q_norm"][0] if "q_norm" in site else 0
    site.launch(
        "rope_latents",
        [capacity, blocks(vectors, lines) + bool(query_rank)],
        _rope_constants(site, size, lines),
        contract=False,
        early=["count", *site.given("norm", "q_norm")],
        vectors=vectors,
        query_rank=query_rank,
    )


@lowers(ops.cache_latents)
def cache_latents(site: Site) -> None:
    per_page, size = site["cache"]
    site.launch(
        "cache_latents",
        [site["x"][0]],
        _rope_constants(site, size, lines=1),
        contract=False,
        early=["count", "rows", "page_table", "norm"],
        group=PAGE_TOKENS // per_page,
    )


def _rope_constants(site: Site, size: int, lines: int) -> Constants:
    """For `latent_rope.j2`."""
    constants: Constants = {
        "size": size,
        "padded": power_of_two(size),
        "lines": lines,
        "rotary": site["angles"][1],
        "stride": site["x"][1],
        "eps": site.op.attributes.get("eps"),
    }
    if not (rounding := ROUNDINGS.get(str(site.op.attributes.get("rounding")))):
        return constants | {"run": None}
    for name, kind in (("value", rounding.values), ("unit", rounding.scales)):
        constants |= {f"{name}_{field}": number for field, number in asdict(kind).items()} if kind else {}
    return constants | {"run": rounding.run, "least_peak": rounding.least_peak, "rounds_unit": bool(rounding.scales)}


@lowers(ops.pool_rows)
def pool_rows(site: Site) -> None:
    batch, width = site.integers("batch", "width").values()
    site.launch(
        "pool_rows",
        [width, batch],
        ring_constants(site),
        warps=8,
        early=["lanes"],
        scalars=site.integers("layer", "first_lane"),
        size=site["out"][1],
        group=site["ring"][1] - MAX_WIDTH,
        shift=0,
        stride=site["projected"][1],
    )


@lowers(ops.attend_window)
def attend_window(site: Site) -> None:
    (_, size), (heads,), dtype = site["entries"], site["sink"], site.buffers["entries"].dtype
    batch, width = site.integers("batch", "width").values()
    block, selects, rotary = site.attribute("block"), "chosen" in site, site["angles"][1]
    window, budget = site["ring"][1] - MAX_WIDTH, site["chosen"][1] if selects else 0
    constants = ring_constants(site) | {
        "dtype": dtype,
        "fp8": False,
        "heads": heads,
        "size": size,
        "rotary": rotary,
        "scale": math.log2(math.e) / math.sqrt(size),
        "block": block,
        "window": window,
        "budget": budget,
        "group": PAGE_TOKENS // site["cache"][0] if selects else None,
    }
    has_tail = rotary <= _TAIL and size == power_of_two(size)
    if "arrivals" in site and has_tail and attends_in_one_launch(site.target, dtype, size, fp8=False, planes=1):
        constants |= {"planes": 1, "cap": None, "tail": _TAIL}
        entries = window + budget + (MAX_WIDTH if block else 0)
        attend_chosen(site, constants, 1, entries, site.given("entries", "ring", "cache"), site.integers("layer"))
        return
    tile = sparse_tile(dtype, size)
    roomy = SHARED_KIB[site.target] > _LITTLE_SHARED_KIB  # or 32 queries and two tiles of entries would not fit
    tile_rows = min(tile.heads if roomy else 16, max(16, power_of_two(heads)))
    site.launch(
        "attend_window",
        [blocks(heads, tile_rows), width, batch],
        constants,
        warps=tile.warps,
        stages=tile.stages if selects else min(tile.stages, 2),  # only a chosen entry's address takes two loads
        early=["lanes"],
        scalars=site.integers("layer", "first_lane"),
        stride=site["queries"][1],
        padded=max(16, power_of_two(size)),
        lines=tile_rows,
        tile_entries=tile.entries,
    )
    if not block:
        remember_entries(site)


@lowers(ops.remember_entries)
def remember_entries(site: Site) -> None:
    batch, width = site.integers("batch", "width").values()
    grid, scalars = [blocks(min(width, site["ring"][1]), MAX_WIDTH), batch], site.integers("layer", "first_lane")
    site.launch("remember_entries", grid, ring_constants(site), early=["lanes"], scalars=scalars, tile_rows=MAX_WIDTH)
