"""Every key of a recipe, with its type and its default. Those that depend on a checkpoint are settled in `resolve`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recipec.compiler.ir.weight_table import Quantize
from recipec.compiler.recipe.values import as_list, choice, count, expand_ranges, folder_name, includes_one, increasing
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.manifest import RANK_COUNTS
from recipec.schema.records import MAX_WIDTH

MAX_CONCURRENCY = 256
MAX_CONTEXT = 2**24
MAX_PREFILL = 16_384
MAX_SPECULATIVE_TOKENS = 2048

Activations = Literal["auto", "fp8"]
CacheRounding = Literal["model", "none"]
DrafterName = Literal[
    "none", "copy", "draft_model", "mtp", "eagle3", "dflash", "dflash2", "dspark", "assistant", "custom"
]
KVCacheType = Literal["auto", "fp8"]
Placement = Literal["gpu", "host"]
Precision = Literal["auto", "float32", "bfloat16"]
RecurrentCommit = Literal["compact", "checkpoints"]
Verifier = Literal["generated", "flashinfer"]
WeightSource = Literal["checkpoint", "random"]

MTP_KEYS = ("steps", "copies", "reuse_selection")

_FORMAT_ALIASES = {"mxfp8": "fp8", "fp4": "nvfp4"}
_Quantize = Annotated[Quantize, choice(*get_args(Quantize), aliases=_FORMAT_ALIASES)]
_DraftFormat = Annotated[Quantize | Literal["none"], choice(*get_args(Quantize), "none", aliases=_FORMAT_ALIASES)]
_Placement = Annotated[Placement, choice(*get_args(Placement), aliases={"cpu": "host"})]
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
    quantize: _Quantize | None = None


class TargetModel(ModelSource):
    adapter: str | None = None
    adapter_revision: str | None = None
    dtype: Annotated[Precision, choice(*get_args(Precision), aliases={"fp32": "float32", "bf16": "bfloat16"})] = "auto"
    embedding: _Placement = "gpu"
    lookup_tables: _Placement = "gpu"
    kv_cache: Annotated[KVCacheType, choice(*get_args(KVCacheType), aliases={"fp8_e4m3": "fp8"})] = "auto"
    prefill_activations: Annotated[Activations, choice(*get_args(Activations))] = "auto"
    cache_rounding: Annotated[CacheRounding, choice(*get_args(CacheRounding))] = "model"
    vision: bool | None = None


class Drafter(ModelSource):
    kind: Annotated[DrafterName, choice(*get_args(DrafterName))] = "copy"
    fixed_width: _Width | None = None
    quantize: _DraftFormat | None = None  # type: ignore[assignment]  # a drafter has a default to turn off
    head: _DraftFormat | None = None
    # Of a learned drafter.
    steps: Annotated[int, count(1, MAX_WIDTH - 1)] | None = None
    copies: bool | None = None
    # Of the mtp kind.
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
        if not isinstance(fields, dict):
            return fields
        implied = {
            "custom": fields.get("implementation"),
            "draft_model": fields.get("checkpoint") or fields.get("config"),
            "dspark": fields.get("block_size") is not None,
            "mtp": any(fields.get(key) is not None for key in MTP_KEYS),
        }
        return next(({"kind": kind} | fields for kind, holds in implied.items() if holds), fields)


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


def _auto_or_shapes(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "auto":
        return None
    if not isinstance(value, list | tuple):
        raise ValueError("use auto, or a list such as [{batch: 1, width: 6}, {batch: 4, width: 3}]")
    return value


_Shapes = Annotated[tuple[Shape, ...] | None, BeforeValidator(_auto_or_shapes, list[Shape] | Literal["auto"])]


class Recipe(_Section):
    name: Annotated[str, AfterValidator(folder_name)]
    model: TargetModel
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
