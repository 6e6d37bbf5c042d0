"""The recipe: what a user asks for. Defaults that depend on the checkpoint are settled in `resolve`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from recipec.compiler.formats.bands import Quantize
from recipec.compiler.recipe_faults import with_all_faults
from recipec.compiler.recipe_layers import read_source
from recipec.compiler.recipe_origin import Fault, FaultyRecipe, Key, Origin
from recipec.compiler.recipe_values import as_list, choice, count, expand_ranges, folder_name, includes_one, increasing
from recipec.compiler.recipe_yaml import Written
from recipec.compiler.wording import listed, shown, suggestion
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.manifest import RANK_COUNTS
from recipec.schema.records import MAX_WIDTH

MAX_CONCURRENCY = 256
MAX_CONTEXT = 2**24
MAX_PREFILL = 16_384
MAX_SPECULATIVE_TOKENS = MAX_CONCURRENCY * MAX_WIDTH

CacheRounding = Literal["model", "none"]
DrafterKind = Literal["none", "copy", "draft_model", "mtp", "eagle3", "dflash", "dspark", "custom"]
Placement = Literal["gpu", "host"]
Precision = Literal["auto", "float32", "bfloat16"]
RecurrentCommit = Literal["compact", "checkpoints"]
Verifier = Literal["generated", "flashinfer"]
WeightSource = Literal["checkpoint", "random"]

_MTP_KEYS = ("steps", "copies", "reuse_selection")

_Width = Annotated[int, count(1, MAX_WIDTH)]
_Range = Annotated[str, Field(pattern=r"^[0-9]+ *(-|\u2013|\.\.) *[0-9]+$")]
_Bucket = Annotated[int, count(PAGE_TOKENS, MAX_PREFILL, step=PAGE_TOKENS)]
_Buckets = Annotated[
    tuple[_Bucket, ...], BeforeValidator(as_list, list[_Bucket] | _Bucket | str), AfterValidator(increasing)
]
_Widths = Annotated[
    tuple[_Width, ...],
    BeforeValidator(expand_ranges, list[_Width | _Range] | _Width | str),
    AfterValidator(increasing),
    AfterValidator(includes_one),
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        # An empty kind stays, to be refused: it could mean none or the default.
        optional = cls.model_fields.keys() - {"kind"}
        return {key: value for key, value in fields.items() if value is not None or key not in optional}


class ModelSource(_Section):
    checkpoint: str | None = None
    revision: str | None = None
    implementation: str | None = None
    weights: Annotated[WeightSource, choice(*get_args(WeightSource))] = "checkpoint"
    config: dict[str, Any] = {}
    quantize: Annotated[Quantize, choice(*get_args(Quantize), aliases={"mxfp8": "fp8", "fp4": "nvfp4"})] | None = None


class TargetModel(ModelSource):
    dtype: Annotated[Precision, choice(*get_args(Precision), aliases={"fp32": "float32", "bf16": "bfloat16"})] = "auto"
    lookup_tables: Annotated[Placement, choice(*get_args(Placement), aliases={"cpu": "host"})] = "gpu"
    cache_rounding: Annotated[CacheRounding, choice(*get_args(CacheRounding))] = "model"
    vision: bool | None = None


class Drafter(ModelSource):
    kind: Annotated[DrafterKind, choice(*get_args(DrafterKind))] = "copy"
    fixed_width: _Width | None = None
    # Of the mtp kind.
    steps: Annotated[int, count(1, MAX_WIDTH - 1)] | None = None
    copies: bool | None = None
    reuse_selection: bool | None = None
    # Of the dspark kind, if the target's checkpoint holds it.
    block_size: Annotated[int, count(1, MAX_WIDTH - 1)] | None = None

    @property
    def has_model(self) -> bool:
        if self.kind == "dspark":
            return bool(self.checkpoint or self.config)
        return self.kind not in ("none", "copy", "mtp")

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, fields: Any) -> Any:
        if isinstance(fields, str):
            return {"kind": fields}
        if isinstance(fields, dict) and fields.get("implementation") and "kind" not in fields:
            return {"kind": "custom"} | fields
        if isinstance(fields, dict) and (fields.get("checkpoint") or fields.get("config")):
            return {"kind": "draft_model"} | fields
        if isinstance(fields, dict) and any(fields.get(key) is not None for key in _MTP_KEYS):
            return {"kind": "mtp"} | fields
        if isinstance(fields, dict) and fields.get("block_size") is not None:
            return {"kind": "dspark"} | fields
        return fields


class Capacities(_Section):
    concurrency: Annotated[int, count(1, MAX_CONCURRENCY)] = 4
    context: Annotated[int, count(2, MAX_CONTEXT)] | None = None
    prefill: _Buckets = (64, 512, 4096)
    image_tokens: _Buckets = (256, 1024, 4096)
    speculative_tokens: Annotated[int, count(1, MAX_SPECULATIVE_TOKENS)] = 128


class Shape(_Section):
    batch: Annotated[int, count(1, MAX_CONCURRENCY)]
    width: _Width
    # Either makes it a packed round.
    draws: Annotated[int, count(1, MAX_WIDTH - 1)] | None = None
    rows: Annotated[int, count(2, MAX_SPECULATIVE_TOKENS)] | None = None


class Parallel(_Section):
    tensor: Annotated[int, count(1, max(RANK_COUNTS))] = 1


def _checkpoint_alone(value: Any) -> Any:
    return {"checkpoint": value} if isinstance(value, str) else value


def _auto_or_shapes(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "auto":
        return None
    if not isinstance(value, list | tuple):
        raise ValueError("use auto, or a list such as [{batch: 1, width: 6}, {batch: 4, width: 3}]")
    return value


_Shapes = Annotated[tuple[Shape, ...] | None, BeforeValidator(_auto_or_shapes, list[Shape] | Literal["auto"])]


class Recipe(_Section):
    name: Annotated[str, AfterValidator(folder_name)]
    model: Annotated[TargetModel, BeforeValidator(_checkpoint_alone)]
    drafter: Drafter = Drafter()
    verifier: Annotated[Verifier, choice(*get_args(Verifier))] = "generated"
    recurrent_commit: Annotated[RecurrentCommit, choice(*get_args(RecurrentCommit))] = "compact"
    widths: _Widths | None = None
    capacities: Capacities = Capacities()
    speculative_shapes: _Shapes = None  # None: auto
    parallel: Parallel = Parallel()


SECTIONS: dict[str, type[_Section]] = {
    "": Recipe,
    "model": TargetModel,
    "drafter": Drafter,
    "capacities": Capacities,
    "speculative_shapes": Shape,
    "parallel": Parallel,
}


@dataclass(frozen=True)
class RecipeFile:
    recipe: Recipe
    origin: Origin


def open_recipe(source: str | Path, overrides: Sequence[str] = ()) -> RecipeFile:
    """Reads a recipe, or makes the default one for a checkpoint folder or a Hub id. `overrides` are KEY=VALUE."""
    return with_all_faults(read_source(source, overrides), checked_recipe)


def checked_recipe(written: Written) -> RecipeFile:
    origin = written.origin
    try:
        recipe = Recipe.model_validate(written.fields)
    except ValidationError as error:
        raise FaultyRecipe(origin.fault(fault["loc"], _complaint(fault)) for fault in error.errors()) from None
    if faults := list(_contradictions(recipe, origin)):
        raise FaultyRecipe(faults)
    return RecipeFile(recipe, origin)


def _contradictions(recipe: Recipe, origin: Origin) -> Iterator[Fault]:
    drafter = recipe.drafter
    if recipe.parallel.tensor not in RANK_COUNTS:
        yield origin.fault(("parallel", "tensor"), f"is {recipe.parallel.tensor}; use {listed(RANK_COUNTS)}")
    yield from _source_faults(recipe.model, "model", origin)
    if drafter.has_model:
        yield from _source_faults(drafter, "drafter", origin)
    for key, field in ModelSource.model_fields.items():
        if not drafter.has_model and getattr(drafter, key) != field.default:
            complaint = f"is set, but kind {drafter.kind} has no model of its own; remove it, or use kind draft_model"
            yield origin.fault(("drafter", key), complaint)
    if drafter.kind == "custom" and not drafter.implementation:
        yield origin.fault(("drafter", "kind"), "is custom, so drafter.implementation must name a class")
    if drafter.implementation and drafter.has_model and drafter.kind not in ("custom", "draft_model"):
        yield origin.fault(("drafter", "kind"), f"is {drafter.kind}, which takes no implementation; remove it")
    for key in _MTP_KEYS:
        if drafter.kind != "mtp" and getattr(drafter, key) is not None:
            yield origin.fault(("drafter", key), f"is set, but kind is {drafter.kind}; remove it, or use kind mtp")
    if drafter.kind == "mtp" and drafter.steps and drafter.copies is False:
        complaint = "leaves the rest of a wide round to copies, which are off; remove it and use narrower widths"
        yield origin.fault(("drafter", "steps"), complaint)


def _source_faults(source: ModelSource, section: str, origin: Origin) -> Iterator[Fault]:
    if source.checkpoint:
        return
    if source.weights != "random" or not source.config:
        complaint = "is missing; give a Hub id or a folder, or else `weights: random` with a config"
        yield origin.fault((section, "checkpoint"), complaint)
    elif source.revision:
        yield origin.fault((section, "revision"), "is set, but there is no checkpoint; remove it")


def _complaint(fault: ErrorDetails) -> str:
    key, found = fault["loc"], f"is {shown(fault['input'])}"
    match fault["type"]:
        case "extra_forbidden":
            return f"is not a known key; {_key_advice(key)}"
        case "missing":
            example = "`model: {checkpoint: HUB_ID_OR_FOLDER}`" if key == ("model",) else "both batch and width"
            return f"is missing; give {example}"
        case "value_error":
            return f"{found}; {fault['ctx']['error']}"
        case "model_type":
            return f"{found}; it takes the keys {listed(SECTIONS[str(key[0])].model_fields, 'and')}"
        case "dict_type":
            return f"{found}; use `key: value` pairs"
        case "bool_type" | "bool_parsing":
            return f"{found}; use true or false"
        case "tuple_type":
            return f"{found}; use a list of numbers"
        case _:
            return f"{found}; use a single piece of text"


def _key_advice(key: Key) -> str:
    homes = [
        f"under {name}" if name else "at the top level" for name, s in SECTIONS.items() if key[-1] in s.model_fields
    ]
    if homes:
        return f"it belongs {listed(homes)}"
    return suggestion(
        key[-1], SECTIONS[str(key[0])].model_fields if len(key) > 1 else [*Recipe.model_fields, "extends"]
    )
