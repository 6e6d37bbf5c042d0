"""Lowers sparse attention and its selector. Grids depend on the shape; tiles, which settle the bits, do not."""

from recipec.codegen.kernel import Constant, power_of_two
from recipec.codegen.kernels.attention import dense
from recipec.codegen.kernels.attention.chosen import attend_chosen
from recipec.codegen.kernels.recurrent.rings import ring_constants
from recipec.codegen.site import Site, blocks, lowers
from recipec.codegen.tuning.attention_tiles import attends_in_one_launch, sparse_tile
from recipec.ops.attention import group_keys
from recipec.ops.attention import selection as ops
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.records import MAX_WIDTH

_SCORED_GROUPS = 64  # to a tile
_SCORED_PAIRS = 128  # (row, head) pairs to a tile, at most
_SCORED_TOKENS = 8  # of a round, to a tile: most rounds have no more
_SCORE_STAGES = 3
# Blocks stride over a row's groups, so a short text in a long context leaves few of them idle.
_SCORE_BLOCKS = 512
_SCORE_SPLITS = (32, 256)  # of one row's groups: the fewest and the most
_PEAK_BLOCKS = 256  # of groups, to a tile

# Scores to a tile, and warps. A round has a block to a row and little else to run; the choice is exact with any tile.
_ROUND_CHOICE = (4096, 16)
_PROMPT_CHOICE = (1024, 4)


@lowers(group_keys.compress_keys)
def compress_keys(site: Site) -> None:
    heads, rotary = site["queries"][1] // site["keys"][1], site["angles"][1]
    early = ["frequencies", "q_norm", "k_norm", *site.given("places", "request", "gain")]
    _compress_groups(site, early, ["line_waves", "column_waves"], heads=heads, rotary=rotary)


@lowers(group_keys.pool_keys)
def pool_keys(site: Site) -> None:
    _compress_groups(site, ["k_norm", "k_bias", "places"], ["first_key"])


def _compress_groups(site: Site, early: list[str], attributes: list[str], **constants: Constant) -> None:
    """For a kernel that is written with `selector.j2`, and named after its op."""
    per_page, size = site["keys"]
    batch, width = site.integers("batch", "width").values()
    site.launch(
        site.op.name,
        [width, batch],
        constants,
        ring_constants(site),
        early=["lanes", "page_table", *early],
        scalars=site.integers("layer", "first_lane"),
        attributes=["shift", "eps", *attributes],
        size=size,
        group=PAGE_TOKENS // per_page,
        stride=site["projected"][1],
    )


@lowers(ops.score_groups)
def score_groups(site: Site) -> None:
    per_page, size = site["keys"]
    batch, width, groups = site["scores"]
    first_query, prompt = int(site.op.attributes.get("first_query", 0)), site.op.attributes["prompt"]
    heads, dtype = (site["queries"][1] - first_query) // size, site.buffers["keys"].dtype
    confined = "candidates" in site  # so rows do not share their keys
    tile_heads = max(16 if confined else 2, power_of_two(heads))  # a dot needs 16 columns
    most_tokens = 1 if confined else max(1, _SCORED_PAIRS // tile_heads)
    tile_tokens = most_tokens if prompt and dtype != "float32" else min(_SCORED_TOKENS, most_tokens)
    token_tiles, (fewest, most) = blocks(width, tile_tokens), _SCORE_SPLITS
    splits = min(max(fewest, _SCORE_BLOCKS // (batch * token_tiles)), most, blocks(groups, _SCORED_GROUPS))
    site.launch(
        "score_groups",
        [splits, token_tiles, batch],
        dense.prefetch_constants(site, "keys", size, wanted=not (prompt or confined)),
        stages=1 if dtype == "float32" else _SCORE_STAGES,
        early=["lanes", "page_table"],
        scalars=site.integers("first_lane", "skipped", "width"),
        attributes=["budget", "block", "shift"],
        dtype=dtype,
        heads=heads,
        size=size,
        group=PAGE_TOKENS // per_page,
        groups=groups,
        first_query=first_query,
        weight_stride=site["weights"][1] if "weights" in site else None,
        listed_blocks=site["candidates"][1] if confined else None,
        tile_groups=_SCORED_GROUPS,
        tile_heads=tile_heads,
        tile_tokens=tile_tokens,
    )


@lowers(ops.choose_groups)
def choose_groups(site: Site) -> None:
    batch, width, groups = site["scores"]
    budget = site["chosen"][1]
    tile, warps = _PROMPT_CHOICE if width > MAX_WIDTH else _ROUND_CHOICE
    tile = max(min(tile, power_of_two(groups)), power_of_two(budget))
    assert tile < 2**15, "a tile's counts must fit half a word"
    site.launch(
        "choose_groups",
        [width, batch],
        warps=warps,
        early=["lanes"],
        scalars=site.integers("first_lane", "skipped"),
        attributes=["group", "shift", "block"],
        groups=groups,
        budget=budget,
        listed_blocks=site["candidates"][1] if "candidates" in site else None,
        tile=tile,
    )


@lowers(ops.score_blocks)
def score_blocks(site: Site) -> None:
    (batch, width, groups), count = site["scores"], site["peaks"][2]
    site.launch(
        "score_blocks",
        [min(blocks(count, _PEAK_BLOCKS), _SCORE_SPLITS[0]), width, batch],
        early=["lanes"],
        scalars=site.integers("first_lane", "skipped"),
        attributes=["block", "budget", "group"],
        groups=groups,
        blocks=count,
        tile=_PEAK_BLOCKS,
    )


@lowers(ops.sparse_attention)
def sparse_attention(site: Site) -> None:
    (planes, kv_heads, _, size), dtype = site["cache"], site.buffers["queries"].dtype
    batch, width, group = site.integers("batch", "width", "group").values()
    budget, prompt = site["chosen"][1], site.op.attributes["prompt"]
    assert not (prompt and "chosen_lanes" in site), "only the rows of a round can reuse a selection"
    constants = dense.attention_constants(site) | {"group": group, "budget": budget, "planes": planes}
    if "arrivals" in site and attends_in_one_launch(site.target, dtype, size, bool(constants["fp8"]), planes):
        attend_chosen(site, constants, kv_heads, (budget + 1) * group + MAX_WIDTH, ["cache"], {})
        return
    tile, sharing, dense_below = sparse_tile(dtype, size), site["queries"][1] // size // kv_heads, 0
    tile_rows = min(tile.heads, max(16, power_of_two(sharing)))
    if prompt and planes == 2:  # its first rows drop nothing, and the dense kernel reads each page once for many
        dense_below = (budget + 1) * group - 1 + int(site.op.attributes.get("shift", 0))
        dense.attend_densely(site, dense_below=dense_below)
    site.launch(
        "sparse_attention",
        [kv_heads * blocks(sharing, tile_rows), width, batch],
        constants,
        warps=tile.warps,
        stages=tile.stages,
        early=["lanes", *site.given("chosen_lanes")],
        scalars=site.integers("first_lane"),
        dense_below=dense_below,
        tile_rows=tile_rows,
        tile_entries=tile.entries,
    )
