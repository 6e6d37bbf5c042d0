"""Lowerings of what joins the ranks. The collectives have no kernel of ours: see `codegen.lowering`."""

from recipec.codegen.kernel import power_of_two
from recipec.codegen.kernels.layers.elementwise import COLUMN_BLOCK, launch_by_row
from recipec.codegen.site import Site, blocks, lowers
from recipec.ops.layers import elementwise, ranks

_COLUMNS_PER_WARP = 256


@lowers(ranks.sum_ranks, elementwise.add_normed)
def sum_ranks(site: Site) -> None:
    """One kernel serves the sums that see whole rows, and so can norm them."""
    capacity, columns = site["out"]
    parts = site["parts"][0] if "parts" in site else 1
    block = power_of_two(columns if site.given("normed", "post_norm") else min(columns, COLUMN_BLOCK))
    site.launch(
        "sum_ranks",
        [capacity, blocks(columns, block)],
        warps=min(16, max(1, block // _COLUMNS_PER_WARP)),
        contract=False,  # whether a square is contracted into its sum could differ from variant to variant
        attributes=["eps", "post_eps"],
        part_count=parts,
        columns=columns,
        block=block,
    )


@lowers(ranks.join_ranks)
def join_ranks(site: Site) -> None:
    parts, capacity, share = site["parts"]
    grid = [capacity, blocks(share, COLUMN_BLOCK), parts]
    site.launch("join_ranks", grid, share=share, columns=site["out"][1], block=COLUMN_BLOCK)


@lowers(ranks.embed_share)
def embed_share(site: Site) -> None:
    launch_by_row(site, "embed_share", "out", share=site["table"][0])
