"""The config of a dense decoder (Llama, Mistral, Qwen2, Qwen3), in its old and new spellings."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from recipec.compiler.models.rope import llama3_frequencies, plain_frequencies
from recipec.compiler.spec import ModelSpec
from recipec.compiler.wording import listed, shown
from recipec.schema.errors import CheckpointError

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
ROPE_TYPES = ("default", "linear", "llama3")

# What transformers assumes for a key that config.json leaves out.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# Keys that would change the forward pass, with the values at which they do not. Null is always harmless.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
}

_Size = Annotated[int, Field(gt=0, le=2**24)]
_Positive = Annotated[float, Field(gt=0, lt=1e30)]


@dataclass(frozen=True)
class DenseConfig:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int  # rows of the embedding and the head
    max_positions: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sliding_window: int | None  # set if any layer slides; the context must then fit in it
    rope_frequencies: tuple[float, ...]  # [head_dim / 2]


class _Published(BaseModel):
    vocab_size: _Size
    hidden_size: _Size = 4096
    intermediate_size: _Size
    num_hidden_layers: int = Field(32, gt=0, le=1024)
    num_attention_heads: _Size = 32
    num_key_value_heads: _Size | None = None
    head_dim: int | None = Field(None, gt=0, le=4096)
    max_position_embeddings: _Size
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _Size | None = None
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 0
    layer_types: list[str] | None = None
    rope_theta: _Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: _Size | None = None


class _Rope(BaseModel):
    rope_theta: _Positive


class _LinearRope(_Rope):
    factor: _Positive


class _Llama3Rope(_LinearRope):
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Size


CONFIG_KEYS = ("architectures", "model_type", *_Published.model_fields, *_UNIMPLEMENTED)

_Fields = TypeVar("_Fields", bound=BaseModel)


def read_dense_config(spec: ModelSpec) -> DenseConfig:
    family = _family(spec)
    _refuse_unimplemented(spec.config, spec.origin)
    published = _validated(_Published, _FAMILY_DEFAULTS[family] | spec.config, f"{spec.origin}: ")
    heads = published.num_attention_heads
    kv_heads = published.num_key_value_heads or heads
    head_dim = published.head_dim or published.hidden_size // heads
    if heads % kv_heads:
        raise CheckpointError(
            f"{spec.origin}: num_key_value_heads is {kv_heads}; it must divide num_attention_heads, which is {heads}"
        )
    if head_dim % 2 or not head_dim:
        raise CheckpointError(f"{spec.origin}: head_dim comes to {head_dim}; RoPE needs a positive even number")
    attention_bias = published.attention_bias and family in ("llama", "qwen3")
    return DenseConfig(
        hidden=published.hidden_size,
        intermediate=published.intermediate_size,
        layers=published.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=published.vocab_size,
        max_positions=published.max_position_embeddings,
        norm_eps=published.rms_norm_eps,
        tied=published.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        o_bias=attention_bias,
        mlp_bias=published.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
        sliding_window=_active_window(published, family, spec.origin),
        rope_frequencies=_rope_frequencies(published, head_dim, spec.origin),
    )


def _family(spec: ModelSpec) -> str:
    architectures, model_type = spec.config.get("architectures"), spec.config.get("model_type")
    supported = f"recipec supports {listed(ARCHITECTURES, 'and')} (model_type {listed(ARCHITECTURES.values())})"
    if not architectures and not model_type:
        raise CheckpointError(f"{spec.origin} has neither architectures nor model_type; {supported}")
    if architectures:
        architecture = architectures[0] if isinstance(architectures, list) else architectures
        # Early conversions spell it LLaMAForCausalLM.
        family = {name.lower(): family for name, family in ARCHITECTURES.items()}.get(str(architecture).lower())
        if family is None:
            raise CheckpointError(f"{spec.origin}: the architecture {architecture} is not implemented; {supported}")
        model_type = model_type or family
    if model_type not in ARCHITECTURES.values():
        raise CheckpointError(f"{spec.origin}: model_type {shown(model_type)} is not implemented; {supported}")
    return str(model_type)


def _refuse_unimplemented(config: dict[str, Any], origin: str) -> None:
    for key, harmless in _UNIMPLEMENTED.items():
        if (value := config.get(key)) is not None and value not in harmless:
            hint = f"; recipec supports {shown(harmless[0])}" if harmless else ""
            raise CheckpointError(f"{origin}: {key} is {shown(value)}, which is not implemented{hint}")


def _active_window(published: _Published, family: str, origin: str) -> int | None:
    layer_types = set((published.layer_types or [])[: published.num_hidden_layers])
    if unknown := sorted(layer_types - {"full_attention", "sliding_attention"}):
        raise CheckpointError(f"{origin}: layer_types holds {listed(unknown, 'and')}, which is not implemented")
    if layer_types:
        slides = "sliding_attention" in layer_types
    else:
        slides = family == "mistral" or published.num_hidden_layers > published.max_window_layers
    return published.sliding_window if slides and (published.use_sliding_window or family == "mistral") else None


def _rope_frequencies(published: _Published, head_dim: int, origin: str) -> tuple[float, ...]:
    key = "rope_scaling" if published.rope_scaling else "rope_parameters"
    given = published.rope_scaling or published.rope_parameters or {}
    _refuse_unimplemented(given, origin)
    if any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError(f"{origin}: {key} differs by layer type, which is not implemented")
    rope_type = given.get("rope_type", given.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise CheckpointError(
            f"{origin}: {key} has the RoPE type {shown(rope_type)}, which is not implemented; "
            f"recipec supports {listed(ROPE_TYPES, 'and')}"
        )
    if rope_type == "default" and given.get("factor") not in (None, 1):
        raise CheckpointError(f"{origin}: {key} has a factor but no RoPE type that uses it; set rope_type")
    values = {
        "rope_theta": (published.rope_parameters or {}).get("rope_theta", published.rope_theta),
        "original_max_position_embeddings": published.max_position_embeddings,
    } | given
    if published.original_max_position_embeddings:
        values["original_max_position_embeddings"] = published.original_max_position_embeddings
    where = f"{origin}: {key}."
    frequencies = plain_frequencies(_validated(_Rope, values, where).rope_theta, head_dim)
    if rope_type == "linear":
        frequencies /= _validated(_LinearRope, values, where).factor
    elif rope_type == "llama3":
        rope = _validated(_Llama3Rope, values, where)
        if rope.high_freq_factor <= rope.low_freq_factor:
            raise CheckpointError(f"{where}high_freq_factor is {rope.high_freq_factor}; it must exceed low_freq_factor")
        frequencies = llama3_frequencies(
            frequencies, rope.factor, rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings
        )
    return tuple(frequencies.tolist())


def _validated(fields: type[_Fields], values: dict[str, Any], where: str) -> _Fields:
    try:
        return fields.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][0]
        if fault["type"] == "missing":
            raise CheckpointError(f"{where}{key} is missing") from None
        advice = fault["msg"].replace("Input", "it", 1).split(", unable")[0]
        raise CheckpointError(f"{where}{key} is {shown(fault['input'])}; {advice}") from None
