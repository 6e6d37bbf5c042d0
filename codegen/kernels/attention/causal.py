"""Lowers attention over all earlier positions, or a window of them, to the best kernels that its GPU and shapes allow.

A round's pages go to KV splits by their place alone, and their results are merged. A prompt's row walks its pages in
order, however the prompt is cut into chunks. Which kernel runs depends on the layer and the GPU, and no kernel's
arithmetic varies with the shape of a batch, so a row's bits do not depend on its company.
"""

from recipec.codegen.kernel import power_of_two
from recipec.codegen.kernels.attention import dense
from recipec.codegen.site import Site, blocks, lowers
from recipec.codegen.tuning import attention_tiles as tiles
from recipec.ops.attention import dense as ops
from recipec.schema.buffers import PAGE_TOKENS

_LEAST_BAND = 8  # rows of a page in shared memory, which are swizzled together
_PIECE_CODES = 4096  # that a warpgroup decodes at a time


@lowers(ops.attention, ops.rope_attention)
def attention(site: Site) -> None:
    if site.op.attributes["prompt"]:
        _attend_prompt(site)
        return
    *_, kv_heads, _, size = site["cache"]
    dtype, fp8 = site.buffers["out"].dtype, site.buffers["cache"].dtype == "uint8"
    if "qkv" in site:
        site.reserve("queries", site["out"], dtype)
    # The workspace must suit every target, and the splits of one launch are never more than those of several.
    kv_splits = dense.kv_split_count(site)
    dense.reserve_kv_splits(site, kv_splits, size)
    if "arrivals" in site and tiles.attends_in_one_launch(site.target, dtype, size, fp8):
        _attend_round(site, tiles.round_splits(kv_heads, kv_splits, has_window=dense.reach_of(site) is not None))
        return
    if "qkv" in site:
        dense.rope_store(site)
    dense.attend_densely(site, kv_splits)
    dense.merge_kv_splits(site, kv_splits)


def _attend_round(site: Site, splits: tiles.RoundSplits) -> None:
    *_, kv_heads, _, size = site["cache"]
    capacity, heads, _, _ = site["partials"]
    batch, width = site.integers("batch", "width").values()
    fp8, pairs = site.buffers["cache"].dtype == "uint8", width * heads // kv_heads
    merged_heads = tiles.merged_heads(heads, size, capacity)
    mergers = capacity * heads // merged_heads
    tile = tiles.round_tile(site.target, size, fp8, pairs, batch, kv_heads, splits.count, mergers)
    assert tile.planes <= 4, "of the pages that are fetched early, only the first two can take new entries"
    row_tiles = blocks(pairs, tile.rows)
    early = ["lanes", "page_table", "count", "rows", *site.given("angles", "q_norm", "k_norm", "k_scale", "v_scale")]
    site.launch(
        "attend_round",
        [kv_heads * splits.count * row_tiles * batch // tile.splits_per_block + mergers],
        dense.attention_constants(site),
        dense.prefetch_constants(site, "cache", PAGE_TOKENS * size, wanted=True),
        {"stride": site["qkv"][1], "rotary": site["angles"][1]} if "qkv" in site else {},
        contract=False,
        registers=tile.registers,
        spread=not tile.claims_registers,
        alone=tile.alone,
        early=[*early, "cache"] if "qkv" in site else early,  # otherwise the launch before it stores the new entries
        scalars={"batch": batch, "row_tiles": row_tiles} | dense.ring_scalars(site),
        attributes=["eps", "value_norm", "borrows"],
        claimed_registers=tile.claims_registers and tile.registers,
        kv_splits=splits.count,
        near_pages=splits.near_pages,
        splits_per_block=tile.splits_per_block,
        tile_rows=tile.rows,
        planes=tile.planes,
        wide=width > 1,
        band=max(_LEAST_BAND, power_of_two(width)),
        merged_heads=merged_heads,
        merged_registers=tiles.MERGED_REGISTERS,
    )


def _attend_prompt(site: Site) -> None:
    *_, kv_heads, _, size = site["cache"]
    batch, width = site.integers("batch", "width").values()
    pairs, fp8 = width * site["queries"][1] // size // kv_heads, site.buffers["cache"].dtype == "uint8"
    tile = tiles.warpgroup_tile(site.target, site.buffers["queries"].dtype, size, fp8, pairs * kv_heads * batch)
    if tile is None:
        dense.attend_densely(site)
        return
    site.launch(
        "attend_prompt",
        [kv_heads, blocks(pairs, tile.rows), batch],
        dense.attention_constants(site),
        registers=tile.registers,
        contract=False,
        early=["lanes"],
        scalars=site.integers("first_lane") | dense.ring_scalars(site),
        tile_rows=tile.rows,
        tile_keys=tile.keys,
        buffers=tile.buffers,
        team_registers=tile.team_registers,
        fetch_registers=tile.fetch_registers,
        held=tile.held,
        piece_codes=_PIECE_CODES,
    )
