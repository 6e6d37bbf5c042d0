"""Launches a round of sparse or window attention, in which each row has entries of its own."""

from collections.abc import Mapping, Sequence

from recipec.codegen.kernel import Constants
from recipec.codegen.kernels.attention import dense
from recipec.codegen.site import Site, blocks
from recipec.codegen.tuning import attention_tiles as tiles


def attend_chosen(
    site: Site, constants: Constants, kv_heads: int, entries: int, sources: Sequence[str], scalars: Mapping[str, int]
) -> None:
    """As a rule a row sees at most so many `entries`, which lie in the `sources`."""
    size, (batch, width) = site[sources[0]][-1], site.integers("batch", "width").values()
    heads = site["out"][1] // size
    tile_rows, kv_splits = tiles.chosen_tile(heads // kv_heads, entries)
    dense.reserve_kv_splits(site, kv_splits, size)
    merged_heads = tiles.merged_heads(heads, size, batch * width)
    row_blocks = kv_heads * blocks(heads // kv_heads, tile_rows) * kv_splits + heads // merged_heads
    settled = all(map(site.is_settled, sources))
    early = site.given("lanes", "page_table", "chosen", "chosen_lanes", "k_scale", "v_scale")
    site.launch(
        "attend_chosen",
        [row_blocks * width * batch],
        constants,
        dense.prefetch_constants(site, sources[0], size, wanted=True),
        contract=False,
        registers=255,
        spread=True,
        early=[*early, *sources] if settled else early,
        scalars={**site.integers("first_lane", "batch", "width"), **scalars},
        kv_heads=kv_heads,
        stride=site["queries"][1],
        settled=settled,
        kv_splits=kv_splits,
        tile_rows=tile_rows,
        merged_heads=merged_heads,
        merged_registers=tiles.MERGED_REGISTERS,
    )
