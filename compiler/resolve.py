"""Holds a recipe against its checkpoints and settles every default. No weights are read or downloaded here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from recipec.compiler.catalog import build_catalog, prefill_buckets, settle_shapes
from recipec.compiler.checkpoint import CONFIG_FILE, Checkpoint, open_checkpoint
from recipec.compiler.checkpoint_text import GENERATION_FILE, Text, eos_token_ids, read_text, sampling_defaults
from recipec.compiler.models import CONFIG_KEYS, Model, open_model, read_config
from recipec.compiler.models.engram import with_token_classes
from recipec.compiler.models.published import flattened
from recipec.compiler.models.standalone_config import lifted
from recipec.compiler.outside.loading import recorded_name, with_outline
from recipec.compiler.outside.outline import open_any
from recipec.compiler.own_drafter import settle_drafter
from recipec.compiler.own_tower import settle_tower
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import ModelSource, Recipe, RecipeFile
from recipec.compiler.recipe_origin import Origin
from recipec.compiler.spec import ModelSpec, MtpSpec, Spec
from recipec.compiler.standalone_drafter import check_packing, settle_kind, settle_widths
from recipec.compiler.wording import closest, listed, shown
from recipec.schema.buffers import DType
from recipec.schema.errors import CheckpointError, RecipeError
from recipec.schema.manifest import TOKENIZER_FILE, Serving
from recipec.schema.records import MAX_STOP_TOKENS, MAX_WIDTH
from recipec.schema.targets import CPU, TARGETS

_KNOWN_CONFIG_KEYS = (*CONFIG_KEYS, "bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class OpenedModel:
    spec: ModelSpec
    model: Model
    checkpoint: Checkpoint | None
    text: Text | None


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
    fetch_weights: bool = True,
) -> Resolved:
    """The options override the recipe's shapes. Only a pickle needs `fetch_weights`: it has no header to read."""
    recipe, origin = recipe_file.recipe, recipe_file.origin
    target_spec, checkpoint = _locate("model", recipe_file, reporter)
    target_spec = with_outline(target_spec, recipe.model.implementation, origin)
    recipe = recipe.model_copy(update={"drafter": settle_drafter(recipe.drafter, target_spec, checkpoint, origin)})
    drafter = None
    if recipe.drafter.has_model:
        kind, drafter = _open_drafter(recipe_file, target_spec, reporter, fetch_weights)
        recipe = recipe.model_copy(update={"drafter": recipe.drafter.model_copy(update={"kind": kind})})
    mtp, full_checkpoints = _mtp(recipe), recipe.recurrent_commit == "checkpoints"
    target_spec = replace(target_spec, mtp=bool(mtp), draft_block=recipe.drafter.block_size or 0)
    target_spec = replace(
        target_spec, full_checkpoints=full_checkpoints, rounds_caches=recipe.model.cache_rounding != "none"
    )
    target_spec, why_no_images = settle_tower(recipe.model.vision, target_spec, checkpoint, origin)
    target = _open(target_spec, checkpoint, reporter)
    block = (drafter or target).model.block
    recipe = settle_widths(recipe, block, drafter.spec if drafter else None, draft_tokens, origin)
    check_packing(recipe, block, origin)
    recipe = settle_shapes(recipe, origin, draft_tokens=draft_tokens, token_capacity=token_capacity, adaptive=adaptive)
    vocabulary = target.model.config.vocabulary
    if target.text:
        vocabulary = min(vocabulary, max(target.text.token_ids.values()) + 1)
    if drafter:
        if drafter.model.config.recurrent:
            complaint = "is a recurrent model, which cannot take back a rejected draft; use the target's own kind mtp"
            raise origin.error(("drafter",), f"{complaint}, or a draft model with attention alone")
        _check_draft_vocabulary(target, drafter, vocabulary, origin)
    models = (target, drafter) if drafter else (target,)

    context = _context(recipe.capacities.context, models, origin)
    automatic: DType = "float32" if targets == (CPU,) else "bfloat16"
    dtype = automatic if recipe.model.dtype == "auto" else recipe.model.dtype
    capacities = {"context": context, "prefill": prefill_buckets(recipe.capacities.prefill, context)}
    if tower := target.model.config.tower:
        capacities["image_tokens"] = prefill_buckets(recipe.capacities.image_tokens, context)
    settled = recipe.model_copy(
        update={
            "model": recipe.model.model_copy(
                update={"dtype": dtype, "vision": bool(tower)} | _recorded(target, recipe.model)
            ),
            "drafter": recipe.drafter.model_copy(update=_recorded(drafter, recipe.drafter)),
            "capacities": recipe.capacities.model_copy(update=capacities),
        }
    )
    spec = Spec(
        target=target.spec,
        drafter_kind=recipe.drafter.kind,
        drafter=drafter.spec if drafter else None,
        dtype=dtype,
        vocabulary=vocabulary,
        context=context,
        catalog=build_catalog(settled, mtp_only=mtp_only),
        targets=targets,
        verifier=recipe.verifier,
        mtp=mtp,
    )
    generation = target.checkpoint.json(GENERATION_FILE) if target.checkpoint else {}
    generation_origin = target.checkpoint.label(GENERATION_FILE) if target.checkpoint else ""
    serving = Serving(
        dtype=dtype,
        vocabulary=vocabulary,
        context=context,
        context_is_default=recipe.capacities.context is None,
        concurrency=recipe.capacities.concurrency,
        drafter=recipe.drafter.kind,
        fixed_width=recipe.drafter.fixed_width,
        eos_token_ids=_end_tokens(target, eos_token_ids(generation, generation_origin), vocabulary),
        sampling_defaults=sampling_defaults(generation, generation_origin),
        recurrent=target.model.config.recurrent,
        images=tower.images if tower else None,
        why_no_images=why_no_images,
    )
    return Resolved(settled, spec, serving, models)


def _open_drafter(
    recipe_file: RecipeFile, target: ModelSpec, reporter: Reporter, fetch_weights: bool
) -> tuple[str, OpenedModel]:
    """Its kind, and the model."""
    source, origin = recipe_file.recipe.drafter, recipe_file.origin
    spec, checkpoint = _locate("drafter", recipe_file, reporter)
    spec = with_outline(
        spec, source.implementation, origin, target.outline.config if target.outline else read_config(target)
    )
    if spec.outline:
        kind = "custom" if spec.outline.is_drafter else "draft_model"
    else:
        kind = settle_kind(source.kind, spec, checkpoint, origin, fetch_weights)
    if kind == "draft_model":
        return kind, _open(spec, checkpoint, reporter)
    if target.outline and not spec.outline:
        complaint = f"is {kind}, which reads inner layers that an outside model does not show; use another kind"
        raise origin.error(("drafter",), complaint)
    spec = replace(spec, drafts_for=target)
    return kind, OpenedModel(spec, open_any(spec), checkpoint, text=None)


def _mtp(recipe: Recipe) -> MtpSpec | None:
    drafter = recipe.drafter
    spec = MtpSpec(drafter.steps or MAX_WIDTH - 1, bool(drafter.copies), bool(drafter.reuse_selection))
    return spec if drafter.kind == "mtp" else None


def _locate(section: str, recipe_file: RecipeFile, reporter: Reporter) -> tuple[ModelSpec, Checkpoint | None]:
    source: ModelSource = getattr(recipe_file.recipe, section)
    role = "target" if section == "model" else section
    checkpoint = open_checkpoint(source, section, recipe_file, reporter)
    published, overrides = flattened(checkpoint.config if checkpoint else {}), flattened(source.config)
    if role == "drafter" and not source.implementation:
        published, overrides = lifted(published), lifted(overrides)
    for key in () if source.implementation else overrides:
        # A config may hold any key, so only a near miss of one that matters is taken for a slip.
        if key not in (*published, *_KNOWN_CONFIG_KEYS) and (meant := closest(key, _KNOWN_CONFIG_KEYS, cutoff=0.85)):
            raise recipe_file.origin.error((section, "config", key), f"is not a known key; did you mean {meant}?")
    origin = f"{recipe_file.origin.place((section, 'config'))}: {section}.config"
    if checkpoint:
        origin = f"{origin} over {checkpoint.label(CONFIG_FILE)}" if source.config else checkpoint.label(CONFIG_FILE)
    config, host_tables = _laid_over(published, overrides), recipe_file.recipe.model.lookup_tables == "host"
    ranks = recipe_file.recipe.parallel.tensor
    spec = ModelSpec(role, config, origin, source.weights == "random", source.quantize, host_tables, ranks=ranks)
    return spec, checkpoint


def _open(spec: ModelSpec, checkpoint: Checkpoint | None, reporter: Reporter) -> OpenedModel:
    model = open_any(spec)  # before the tokenizer is fetched, so that a refusal comes at once
    text = read_text(checkpoint, reporter, model.chat_template) if checkpoint else None
    if model.config.engram:
        spec = with_token_classes(spec, text.files[TOKENIZER_FILE] if text else None)
        model = open_model(spec)
    return OpenedModel(spec, model, checkpoint, text)


def _laid_over(published: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE settings have two spellings, and an override must win whichever of them the checkpoint uses."""
    config = dict(published)
    if overrides.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        for key in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := config.pop(key, None), dict):
                config["rope_scaling"] = {name: value for name, value in rope.items() if name != "rope_theta"}
                config |= {name: value for name, value in rope.items() if name == "rope_theta"}
        if "rope_parameters" in overrides:
            config.pop("rope_scaling", None)
    return config | overrides


def _recorded(opened: OpenedModel | None, source: ModelSource) -> dict[str, Any]:
    files = opened.checkpoint.files if opened and opened.checkpoint else None
    identity = {"checkpoint": files.name, "revision": files.revision} if files else {}
    return identity | {"implementation": recorded_name(source.implementation)}


def _check_draft_vocabulary(target: OpenedModel, drafter: OpenedModel, vocabulary: int, origin: Origin) -> None:
    advice = "use a draft model that shares the target's tokenizer, or kind copy"
    if (rows := drafter.model.config.vocabulary) < vocabulary:
        raise origin.error(("drafter",), f"has {rows} token ids, and the target emits {vocabulary}; {advice}")
    if target.text and drafter.text:
        # An id that only one of them names, such as a later chat tag, cannot mean two things.
        theirs = {index: token for token, index in drafter.text.token_ids.items() if index < vocabulary}
        clashes = [
            (index, token) for token, index in target.text.token_ids.items() if theirs.get(index, token) != token
        ]
        if clashes:
            index, token = min(clashes)
            complaint = f"reads id {index} as {theirs[index]!r}, and the target reads it as {token!r}; {advice}"
            raise origin.error(("drafter",), complaint)


def _context(asked: int | None, models: Sequence[OpenedModel], origin: Origin) -> int:
    key = ("capacities", "context")
    context = asked or min(opened.model.config.max_positions for opened in models)
    limits = [(opened.model.config.max_positions, f"the {opened.spec.role}'s position limit is") for opened in models]
    for opened in models:
        if window := opened.model.config.sliding_window:
            limits.append((window, f"sliding windows are not implemented, and the {opened.spec.role}'s window is"))
    limit, reason = min(limits, key=lambda pair: pair[0])
    if context > limit:
        found = f"is {context}" if asked else f"defaults to {context}"
        raise origin.error(key, f"{found}, but {reason} {limit}; set capacities.context to {limit} or less in a recipe")
    return context


def _end_tokens(target: OpenedModel, from_generation: list[int], vocabulary: int) -> tuple[int, ...]:
    ids = {*eos_token_ids(target.spec.config, target.spec.origin), *from_generation}
    if target.text and target.text.eos_token_id is not None:
        ids.add(target.text.eos_token_id)
    reachable = tuple(sorted(token for token in ids if 0 <= token < vocabulary))
    if len(reachable) > MAX_STOP_TOKENS:
        raise CheckpointError(
            f"{target.spec.origin}: there are {len(reachable)} EOS ids; at most {MAX_STOP_TOKENS} fit"
        )
    return reachable
