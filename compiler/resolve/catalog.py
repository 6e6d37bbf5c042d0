"""Which graphs a bundle holds."""

from recipec.compiler.drafters.registry import KINDS
from recipec.compiler.recipe.keys import MAX_SPECULATIVE_TOKENS, Drafter, Recipe, Shape
from recipec.compiler.recipe.origin import Origin
from recipec.compiler.wording import listed
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from recipec.schema.errors import RecipeError
from recipec.schema.manifest import Entry
from recipec.schema.records import MAX_WIDTH

_SPARSE_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # a width between two of these would gain next to nothing
_MIXED_CHUNK = 448  # rows; with the rounds beside it, four whole tiles of 128
_SCORED_CHUNK = 256  # rows, each of which has float32 logits in scratch


def batch_sizes(concurrency: int) -> tuple[int, ...]:
    return tuple(2**power for power in range((concurrency - 1).bit_length() + 1))


def sparse_widths(own: int, drafter: Drafter) -> tuple[int, ...]:
    """Returns the default widths, for a drafter that fills rounds up to `own` by itself. Copies fill a wider one."""
    widest = MAX_WIDTH if drafter.copies else own
    narrower = {width for width in _SPARSE_WIDTHS if width < own}
    return tuple(sorted(narrower | {own, widest, min(drafter.fixed_width or 1, widest)}))


def prefill_buckets(asked: tuple[int, ...], context: int) -> tuple[int, ...]:
    return tuple(sorted({min(rows, pages_for(context) * PAGE_TOKENS) for rows in asked}))


def settle_shapes(
    recipe: Recipe,
    origin: Origin,
    *,
    draft_tokens: int | None = None,
    token_capacity: int | None = None,
    adaptive: bool | None = None,
) -> Recipe:
    """Returns the recipe with its widths and every speculative shape written out. The options override it."""
    _check_options(recipe, draft_tokens, token_capacity)
    widths, fixed_width = _widths(recipe), recipe.drafter.fixed_width
    batches = batch_sizes(recipe.capacities.concurrency)
    capacity = token_capacity or recipe.capacities.speculative_tokens
    if fixed_width and fixed_width not in widths:
        origin.note(("drafter", "fixed_width"), f"is {fixed_width}; use one of the widths, {listed(widths)}")
        fixed_width = None
    if recipe.drafter.kind != "none":
        _check_shapes(recipe, origin, widths, max(capacity, recipe.capacities.speculative_tokens))
    if draft_tokens is not None:
        widths = tuple(range(1, draft_tokens + 2))
        fixed_width = fixed_width and min(fixed_width, widths[-1])

    asked = recipe.speculative_shapes
    grid = [Shape(batch=batch, width=width) for batch in batches for width in widths if recipe.drafter.kind != "none"]
    shapes = tuple(
        shape
        for shape in grid
        if shape.width == 1 or (shape.batch * shape.width <= capacity and (asked is None or shape in asked))
    )
    packed = dict.fromkeys(_written_out(shape) for shape in asked or () if grid and (shape.rows or shape.draws))
    shapes += tuple(shape for shape in packed if shape.width in widths and (shape.rows or 0) <= capacity)
    if adaptive is not None:
        fixed_width = None if adaptive else max((shape.width for shape in shapes), default=None)
    if fixed_width and fixed_width > 1 and all(shape.width != fixed_width for shape in shapes):
        origin.note(
            ("drafter", "fixed_width"),
            f"is {fixed_width}, but no graph has that width; see speculative_shapes and capacities.speculative_tokens",
        )
    settled = {
        "widths": widths,
        "speculative_shapes": shapes,
        "drafter": recipe.drafter.model_copy(update={"fixed_width": fixed_width}),
        "capacities": recipe.capacities.model_copy(update={"speculative_tokens": capacity}),
    }
    return recipe.model_copy(update=settled)


def build_catalog(recipe: Recipe, *, mtp_only: bool = False) -> tuple[Entry, ...]:
    """Returns the graphs of a recipe whose shapes and prefill buckets are settled."""
    drafts = recipe.drafter.kind != "none"
    if mtp_only and not drafts:
        raise RecipeError("--mtp-only leaves no graphs, since drafter.kind is none; drop the option or name a drafter")
    entries = [Entry("fill")] if "random" in (recipe.model.weights, recipe.drafter.weights) else []
    entries.append(Entry("init"))
    batches = batch_sizes(recipe.capacities.concurrency)
    if not mtp_only:
        entries += _prompt_graphs(recipe, speculation=False)
        entries += [Entry("decode", batch, 1, False) for batch in batches]
    if drafts:
        entries += _prompt_graphs(recipe, speculation=True)
        entries += [
            Entry("speculative", shape.batch, shape.width, True, shape.draws or 0, shape.rows or 0)
            for shape in recipe.speculative_shapes or ()
        ]
    entries += [Entry("vision", 1, tokens) for tokens in recipe.capacities.image_tokens if recipe.model.vision]
    return (*entries, Entry("snapshot"), Entry("restore"))


def _prompt_graphs(recipe: Recipe, speculation: bool) -> list[Entry]:
    buckets, batch = recipe.capacities.prefill, batch_sizes(recipe.capacities.concurrency)[-1]
    mixes = batch > 1 and recipe.model.prefill_activations == "auto"  # or a round's rows would be rounded as a prompt's
    # Padding lanes cost next to nothing, so mixed graphs are made for the largest batch alone.
    chunks = sorted({min(rows, _MIXED_CHUNK) for rows in buckets}) if mixes else []
    return [
        *(Entry("prefill", 1, rows, speculation) for rows in buckets),
        Entry("scored_prefill", 1, min(buckets[-1], _SCORED_CHUNK), speculation),
        *(Entry("mixed", batch, rows, speculation) for rows in chunks),
        Entry("resume", 1, 1, speculation),
    ]


def _written_out(packed: Shape) -> Shape:
    draws, rows = packed.draws or packed.width - 1, packed.rows or packed.batch * packed.width
    return packed.model_copy(update={"draws": draws, "rows": rows})


def _widths(recipe: Recipe) -> tuple[int, ...]:
    if recipe.drafter.kind != "none":
        if recipe.widths:
            return recipe.widths
        if recipe.speculative_shapes is not None:
            return tuple(sorted({1} | {shape.width for shape in recipe.speculative_shapes}))
    return sparse_widths(KINDS[recipe.drafter.kind].widest, recipe.drafter)


def _check_options(recipe: Recipe, draft_tokens: int | None, token_capacity: int | None) -> None:
    if draft_tokens is not None and not 0 <= draft_tokens < MAX_WIDTH:
        raise RecipeError(f"--draft-tokens is {draft_tokens}; use a number from 0 to {MAX_WIDTH - 1}")
    if draft_tokens and recipe.drafter.kind == "none":
        raise RecipeError(f"--draft-tokens is {draft_tokens}, but drafter.kind is none; use 0, or name a drafter")
    if token_capacity is not None and not 1 <= token_capacity <= MAX_SPECULATIVE_TOKENS:
        raise RecipeError(
            f"--speculative-token-capacity is {token_capacity}; use a number from 1 to {MAX_SPECULATIVE_TOKENS}"
        )


def _check_shapes(recipe: Recipe, origin: Origin, widths: tuple[int, ...], capacity: int) -> None:
    batches = batch_sizes(recipe.capacities.concurrency)
    for index, shape in enumerate(recipe.speculative_shapes or ()):
        key = ("speculative_shapes", index)
        if shape.batch not in batches:
            origin.note((*key, "batch"), f"is {shape.batch}; this concurrency allows {listed(batches)}")
        elif shape.width not in widths:
            origin.note((*key, "width"), f"is {shape.width}; use one of the widths, {listed(widths)}")
        elif shape.draws and shape.draws >= shape.width:
            origin.note((*key, "draws"), f"is {shape.draws}; width {shape.width} verifies {shape.width - 1} at most")
        elif shape.rows and not shape.batch < shape.rows <= shape.batch * shape.width:
            bounds = f"above batch, {shape.batch}, and at most batch x width, {shape.batch * shape.width}"
            origin.note((*key, "rows"), f"is {shape.rows}; it must be {bounds}")
        elif shape.width > 1 and (rows := shape.rows or shape.batch * shape.width) > capacity:
            origin.note(key, f"has {rows} rows; raise capacities.speculative_tokens from {capacity} to {rows}")
