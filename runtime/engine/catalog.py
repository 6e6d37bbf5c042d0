"""The graphs that one serving mode uses, out of a bundle's catalog."""

from dataclasses import dataclass, replace

from recipec.runtime.messages import Options
from recipec.runtime.speculation.shapes import Shape, shape_of
from recipec.schema.errors import BundleError, RecipecError
from recipec.schema.manifest import Entry, GraphKind, Manifest
from recipec.schema.records import MAX_WIDTH

_SLIGHT_UPKEEP = 0.04  # of a step; to save less is not worth the loading of more graphs
_NARROWEST = (Entry("decode", speculation=False), Entry("speculative", speculation=True))


@dataclass(frozen=True)
class Catalog:
    others: tuple[Entry, ...]  # every graph but the rounds, from the narrowest
    rounds: dict[int, dict[Shape, Entry]]  # by batch capacity from the smallest, then by shape; if fixed, by width
    speculative: bool
    fixed_width: int | None  # None: adaptive
    ordinary: "Catalog | None" = None  # for requests that have given up the drafter; None: none ever does

    @property
    def entries(self) -> list[Entry]:
        own = [*self.others, *(entry for row in self.rounds.values() for entry in row.values())]
        return list(dict.fromkeys(own + self.ordinary.entries)) if self.ordinary else own

    @property
    def shapes(self) -> dict[int, list[Shape]]:
        return {batch: list(row) for batch, row in self.rounds.items()}

    @property
    def mixes(self) -> bool:
        """Whether a prompt's chunk can share a graph with running requests."""
        return any(entry.kind == "mixed" for entry in self.others)

    def graph(self, kind: GraphKind, tokens: int = 1) -> Entry:
        """The narrowest graph of a kind that takes this many tokens at once, or else the widest."""
        entries = [entry for entry in self.others if entry.kind == kind]
        if not entries:
            raise BundleError(f"the bundle has no {kind} graph; compile its recipe again")
        return next((entry for entry in entries if entry.width >= tokens), entries[-1])

    def batch_for(self, requests: int) -> int:
        return next(batch for batch in self.rounds if batch >= requests)


def select_catalog(manifest: Manifest, options: Options) -> Catalog:
    if options.draft_tokens is not None and options.draft_tokens < 0:
        raise RecipecError(f"draft tokens is {options.draft_tokens}; it must be 0 or more")
    modes = {entry.speculation for entry in manifest.catalog}
    if options.draft_tokens == 0 and False not in modes:
        raise RecipecError(f"{manifest.name} was compiled with --mtp-only, so it has no graphs for ordinary decoding")
    speculative = True in modes and options.draft_tokens != 0
    if options.history_drafts and not speculative:
        raise RecipecError(
            "history drafts need speculative graphs: a drafter other than none, and draft tokens above 0"
        )
    unused = ("fill",) if options.prefix_cache else ("fill", "snapshot", "restore", "resume")
    entries = sorted(
        (entry for entry in manifest.catalog if entry.speculation in (None, speculative) and entry.kind not in unused),
        # The fullest of a width comes last.
        key=lambda entry: (entry.batch, entry.width, not entry.rows, entry.rows, entry.draws),
    )
    widest = MAX_WIDTH if options.draft_tokens is None else options.draft_tokens + 1
    rounds = [entry for entry in entries if entry.is_round and entry.width <= widest]
    widths = {entry.width for entry in rounds}
    recipe_width = manifest.serving.fixed_width
    adaptive = len(widths) > 1 and (recipe_width is None if options.adaptive is None else options.adaptive)
    fixed_width = None if adaptive else max(width for width in widths if width <= (recipe_width or width))
    by_batch: dict[int, dict[Shape, Entry]] = {}
    for entry in rounds:
        if adaptive or entry.width == 1:
            by_batch.setdefault(entry.batch, {})[shape_of(entry)] = entry
        elif recipe_width is None or entry.width == fixed_width:  # with none named, each batch has its own widest
            by_batch[entry.batch] = {entry.width: entry}
    stops_upkeep = adaptive and manifest.serving.drafter != "copy" and guess_upkeep(manifest) > _SLIGHT_UPKEEP
    ordinary = (
        select_catalog(manifest, replace(options, draft_tokens=0, history_drafts=False)) if stops_upkeep else None
    )
    others = tuple(entry for entry in entries if not entry.is_round)
    return Catalog(others, by_batch, speculative, fixed_width, ordinary)


def guess_upkeep(manifest: Manifest) -> float:
    """What the drafter's upkeep adds to a step if every op costs the same, or 0 if there is no ordinary step.

    A program's size stands for its ops. The drafter's are seldom the larger ones, so the guess errs high.
    """
    sizes = {entry.kind: manifest.files[entry.file].size for entry in manifest.catalog if entry in _NARROWEST}
    return sizes["speculative"] / sizes["decode"] - 1 if len(sizes) == 2 else 0.0
