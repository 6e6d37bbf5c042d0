"""The graphs that one serving mode uses, out of a bundle's catalog."""

from dataclasses import dataclass

from recipec.runtime.messages import Options
from recipec.schema.errors import RecipecError
from recipec.schema.manifest import Entry, Manifest


@dataclass(frozen=True)
class Catalog:
    prefills: tuple[Entry, ...]  # from the smallest
    rounds: dict[int, dict[int, Entry]]  # by batch capacity from the smallest, then by width
    speculative: bool
    fixed_width: int | None  # None: adaptive

    @property
    def entries(self) -> list[Entry]:
        return [Entry("init"), *self.prefills, *(entry for row in self.rounds.values() for entry in row.values())]

    @property
    def widths(self) -> dict[int, list[int]]:
        return {batch: sorted(row) for batch, row in self.rounds.items()}

    def prefill_for(self, tokens: int) -> Entry:
        return next((entry for entry in self.prefills if entry.width >= tokens), self.prefills[-1])

    def batch_for(self, requests: int) -> int:
        return next(batch for batch in self.rounds if batch >= requests)


def select_catalog(manifest: Manifest, options: Options) -> Catalog:
    if options.draft_tokens is not None and options.draft_tokens < 0:
        raise RecipecError(f"draft tokens is {options.draft_tokens}; it must be 0 or more")
    modes = {entry.speculation for entry in manifest.catalog}
    if options.draft_tokens == 0 and False not in modes:
        raise RecipecError(f"{manifest.name} was compiled with --mtp-only, so it has no graphs for ordinary decoding")
    speculative = True in modes and options.draft_tokens != 0
    entries = sorted(
        (entry for entry in manifest.catalog if entry.speculation == speculative),
        key=lambda entry: (entry.batch, entry.width),
    )
    rounds = [
        entry
        for entry in entries
        if entry.kind != "prefill" and (options.draft_tokens is None or entry.width <= options.draft_tokens + 1)
    ]
    widths = {entry.width for entry in rounds}
    recipe_width = manifest.serving.fixed_width
    adaptive = len(widths) > 1 and (recipe_width is None if options.adaptive is None else options.adaptive)
    fixed_width = None if adaptive else max(width for width in widths if width <= (recipe_width or width))
    by_batch: dict[int, dict[int, Entry]] = {}
    for entry in rounds:
        if adaptive or entry.width == 1:
            by_batch.setdefault(entry.batch, {})[entry.width] = entry
        elif entry.width == fixed_width:  # width 1 is needed only where this one is missing
            by_batch[entry.batch] = {entry.width: entry}
    return Catalog(tuple(entry for entry in entries if entry.kind == "prefill"), by_batch, speculative, fixed_width)
