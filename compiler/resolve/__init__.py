"""Holds a recipe against its checkpoints and settles every default. No shard is downloaded here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from recipec.compiler.ir.spec import DrafterSettings, Spec
from recipec.compiler.plugins.loading import load_model, recorded_name
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import RecipeFile
from recipec.compiler.recipe.keys import Drafter as Drafter
from recipec.compiler.recipe.keys import ModelSource, Recipe
from recipec.compiler.resolve.activations import check_fp8_prefill
from recipec.compiler.resolve.adapter import check_left_out, settle_adapter, with_adapters_vocabulary
from recipec.compiler.resolve.catalog import build_catalog, prefill_buckets, settle_shapes
from recipec.compiler.resolve.draft_formats import DraftFormats, lend_head
from recipec.compiler.resolve.drafter import (
    borrow_mtp,
    check_packing,
    open_drafter,
    settle_own_layers,
    settle_widths,
)
from recipec.compiler.resolve.kv_cache import check_fp8_cache, ring_windows, with_kv_scales
from recipec.compiler.resolve.limits import settle_context, settle_vocabulary, with_vocabulary
from recipec.compiler.resolve.opening import OpenedModel, blaming_config, locate, open_located
from recipec.compiler.resolve.stored_parts import settle_head, settle_tower
from recipec.compiler.weights.checkpoint import Checkpoint
from recipec.compiler.weights.checkpoint.peft_tensors import sort_tensors
from recipec.compiler.weights.checkpoint.text import eos_token_ids, read_generation, sampling_defaults
from recipec.compiler.wording import listed, shown
from recipec.schema.buffers import DType
from recipec.schema.errors import CheckpointError, RecipeError
from recipec.schema.manifest import Serving
from recipec.schema.records import MAX_STOP_TOKENS, MAX_WIDTH
from recipec.schema.targets import CPU, TARGETS


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe  # with every default filled in, and no path
    spec: Spec
    serving: Serving
    models: tuple[OpenedModel, ...]  # the target, then any draft model


def check_targets(targets: Sequence[str]) -> tuple[str, ...]:
    asked = {target.strip().lower() for target in targets}
    if unknown := sorted(asked - set(TARGETS)):
        raise RecipeError(f"the target {shown(unknown[0])} is unknown; use {listed(TARGETS)}")
    return tuple(target for target in TARGETS if target in asked)


def resolve(
    recipe_file: RecipeFile,
    targets: tuple[str, ...],
    reporter: Reporter,
    *,
    mtp_only: bool = False,
    draft_tokens: int | None = None,
    token_capacity: int | None = None,
    adaptive: bool | None = None,
    shown_taps: Sequence[int] = (),
    fetch_weights: bool = True,
) -> Resolved:
    """The options override the recipe's shapes. Only a pickle needs `fetch_weights`: it has no header to read."""
    origin, asked = recipe_file.origin, recipe_file.recipe
    automatic: DType = "float32" if targets == (CPU,) else "bfloat16"
    dtype = automatic if asked.model.dtype == "auto" else asked.model.dtype
    # On the CPU unpacking costs more than it saves, and on a GPU float32 is for comparisons.
    formats = DraftFormats.of(asked.drafter, by_default=automatic == dtype == "bfloat16")
    recipe, target, drafter, why_no_images = _open_models(recipe_file, formats, reporter, fetch_weights)
    models = (target, drafter) if drafter else (target,)

    drafting = models[-1].model
    recipe = settle_widths(recipe, drafting, draft_tokens, origin)
    check_packing(recipe, drafting.config.draft_block, origin)
    recipe = settle_shapes(recipe, origin, draft_tokens=draft_tokens, token_capacity=token_capacity, adaptive=adaptive)
    check_fp8_cache(target, origin)
    if fp8_prefill := recipe.model.prefill_activations == "fp8":
        check_fp8_prefill(target, targets, origin)
    context = settle_context(recipe.capacities.context, models, origin)
    origin.raise_faults()

    settled, keys = _as_recorded(recipe, target, drafter, dtype, context), recipe.drafter
    spec = Spec(
        target=target.spec,
        drafter=drafter.spec if drafter else None,
        drafter_settings=DrafterSettings(
            keys.kind, keys.steps or MAX_WIDTH - 1, bool(keys.copies), bool(keys.reuse_selection)
        ),
        dtype=dtype,
        vocabulary=settle_vocabulary(target),
        context=context,
        catalog=build_catalog(settled, mtp_only=mtp_only),
        targets=targets,
        verifier=recipe.verifier,
        fp8_prefill=fp8_prefill,
        ring_windows=ring_windows(models, context, recipe.capacities.concurrency),
        shown_taps=tuple(shown_taps),
    )
    with blaming_config(target.spec, recipe_file):
        eos = eos_token_ids(target.spec.config, target.spec.origin)
    return with_stored_heads(Resolved(settled, spec, _serving(recipe, spec, target, eos, why_no_images), models))


def with_stored_heads(resolved: Resolved) -> Resolved:
    """This step reads weights if they are local, so it is taken again after a download."""
    target, *drafters = models = tuple(
        with_kv_scales(settle_adapter(settle_head(opened))) for opened in resolved.models
    )
    spec = replace(resolved.spec, target=target.spec, drafter=drafters[0].spec if drafters else None)
    return replace(resolved, spec=spec, models=models)


def _open_models(
    recipe_file: RecipeFile, formats: DraftFormats, reporter: Reporter, fetch_weights: bool
) -> tuple[Recipe, OpenedModel, OpenedModel | None, str | None]:
    """Returns the recipe with its drafter's kind, the target, any drafter that has weights, and why no images are read.

    The drafter comes first, since it decides which parts of the target's checkpoint are compiled.
    """
    recipe, origin = recipe_file.recipe, recipe_file.origin
    spec, checkpoint = locate("model", recipe_file, reporter)
    with origin.blaming(("model", "adapter")):
        adapter = sort_tensors(checkpoint.adapter) if checkpoint and checkpoint.adapter else None
    spec = with_adapters_vocabulary(spec, adapter) if adapter else spec
    with blaming_config(spec, recipe_file):
        spec, family = load_model(spec, recipe.model.implementation, origin)
        config = family.config_of(spec)
    with origin.blaming(("drafter", "checkpoint")):
        located = locate("drafter", recipe_file, reporter)
        drafting, spec = borrow_mtp(recipe.drafter, located, spec, config, family, checkpoint, origin)
    (drafting, spec), drafter = settle_own_layers(drafting, spec, family, config, checkpoint, origin), None
    if drafting.has_model:
        with origin.blaming(("drafter", "checkpoint")):
            kind, drafter = open_drafter(recipe_file, located, spec, config, formats, reporter, fetch_weights)
        drafting = drafting.model_copy(update={"kind": kind.name})
    spec = replace(
        spec,
        draft_layers=formats.layers if spec.mtp or spec.draft_block else None,
        full_checkpoints=recipe.recurrent_commit == "checkpoints",
        fp8_cache=recipe.model.kv_cache == "fp8",
        rounds_caches=recipe.model.cache_rounding != "none",
    )
    spec, why_no_images = settle_tower(recipe.model.vision, spec, family, checkpoint, origin)
    target = open_located(spec, family, checkpoint, recipe_file, reporter)
    if adapter and recipe.model.vision is not False:
        check_left_out(target, adapter, origin)
    drafter = drafter and with_vocabulary(drafter, target, origin)
    drafting, target = lend_head(drafting, formats, target, drafter, origin, fetch_weights)
    return recipe.model_copy(update={"drafter": drafting}), target, drafter, why_no_images


def _as_recorded(
    recipe: Recipe, target: OpenedModel, drafter: OpenedModel | None, dtype: DType, context: int
) -> Recipe:
    """Returns it with its last defaults written out, and its paths replaced by names."""
    has_tower = bool(target.model.config.tower)
    capacities = {"context": context, "prefill": prefill_buckets(recipe.capacities.prefill, context)}
    if has_tower:
        capacities["image_tokens"] = prefill_buckets(recipe.capacities.image_tokens, context)
    model = {"dtype": dtype, "vision": has_tower} | _recorded(target.checkpoint, recipe.model)
    others = target.checkpoint.by_role("target") if target.checkpoint else {}
    if adapter := others.get("adapter"):
        model |= {"adapter": adapter.files.name, "adapter_revision": adapter.files.revision}
    drafting = _recorded(drafter.checkpoint if drafter else others.get("drafter"), recipe.drafter)
    return recipe.model_copy(
        update={
            "model": recipe.model.model_copy(update=model),
            "drafter": recipe.drafter.model_copy(update=drafting),
            "capacities": recipe.capacities.model_copy(update=capacities),
        }
    )


def _recorded(checkpoint: Checkpoint | None, source: ModelSource) -> dict[str, Any]:
    files = checkpoint.files if checkpoint else None
    identity = {"checkpoint": files.name, "revision": files.revision} if files else {}
    return identity | {"implementation": recorded_name(source.implementation)}


def _serving(recipe: Recipe, spec: Spec, target: OpenedModel, eos: list[int], why_no_images: str | None) -> Serving:
    generation, generation_origin = (
        read_generation(target.checkpoint, recipe.model.config) if target.checkpoint else ({}, "")
    )
    tower = target.model.config.tower
    return Serving(
        dtype=spec.dtype,
        vocabulary=spec.vocabulary,
        context=spec.context,
        context_is_default=recipe.capacities.context is None,
        concurrency=recipe.capacities.concurrency,
        drafter=recipe.drafter.kind,
        fixed_width=recipe.drafter.fixed_width,
        eos_token_ids=_end_tokens(target, eos + eos_token_ids(generation, generation_origin), spec.vocabulary),
        sampling_defaults=sampling_defaults(generation, generation_origin),
        recurrent=target.model.config.recurrent or bool(spec.ring_windows),
        images=tower.images if tower else None,
        why_no_images=why_no_images,
    )


def _end_tokens(target: OpenedModel, configured: list[int], vocabulary: int) -> tuple[int, ...]:
    ids = set(configured)
    if target.text and target.text.eos_token_id is not None:
        ids.add(target.text.eos_token_id)
    if target.text:
        ids.update(target.text.token_ids.get(spelling, -1) for spelling in target.model.family.end_tokens)
    reachable = tuple(sorted(token for token in ids if 0 <= token < vocabulary))
    if len(reachable) > MAX_STOP_TOKENS:
        raise CheckpointError(
            f"{target.spec.origin}: there are {len(reachable)} EOS ids; at most {MAX_STOP_TOKENS} fit"
        )
    return reachable
