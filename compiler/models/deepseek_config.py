"""DeepSeek-V4.1-Flash's config. A key that it leaves out has the release's value, unless it names layers."""

import itertools
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from recipec.compiler.models.config import DecoderConfig, Layer, OwnDspark
from recipec.compiler.models.hybrid_config import primes_from
from recipec.compiler.models.published import Positive, Size, Small, checked_experts, refuse_unimplemented, validated
from recipec.compiler.models.rope import plain_frequencies, yarn_frequencies
from recipec.compiler.models.shapes import BlendShape, BlockShape, EngramShape, ExpertShape, Reach, WindowShape
from recipec.compiler.spec import ModelSpec
from recipec.schema.buffers import PAGE_TOKENS
from recipec.schema.errors import CheckpointError

FAMILIES = ("deepseek_v41",)

_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "num_key_value_heads": (1,),
    "scoring_func": ("sqrtsoftplus",),
    "topk_method": ("noaux_tc",),
    "n_group": (1,),
    "tie_word_embeddings": (False,),
}

_Head = Annotated[int, Field(gt=0, le=512, multiple_of=32)]  # its roundings take 32 values at a time
_Experts = Annotated[int, Field(gt=0, le=4096)]
_Picks = Annotated[int, Field(gt=0, le=64)]


class _Yarn(BaseModel):
    rope_type: Literal["yarn"] = "yarn"
    factor: Positive = 16
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    original_max_position_embeddings: Size = 65536


class _Published(BaseModel):
    vocab_size: Size = 129280
    hidden_size: Size = 5120
    num_hidden_layers: Small = 40
    max_position_embeddings: Size = 1048576
    rms_norm_eps: Positive = 1e-20
    swiglu_limit: Positive = 10.0
    num_attention_heads: Small = 64
    head_dim: _Head = 512
    qk_rope_head_dim: int = Field(default=64, gt=0, multiple_of=2)
    q_lora_rank: int = Field(default=1280, gt=0, le=8192)
    o_groups: Small = 8
    o_lora_rank: Size = 1024
    sliding_window: Small = 128
    rope_theta: Positive = 10000.0
    compress_rope_theta: float = Field(default=160000.0, gt=1, lt=1e30)
    rope_scaling: dict[str, Any] | None = None
    compress_ratios: list[NonNegativeInt]
    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    index_n_heads: int = Field(default=32, gt=0, le=128)
    index_head_dim: _Head = 128
    index_topk: int = Field(default=512, gt=0, le=8192)
    candidate_source_layer_id: int | None = None
    candidate_topk_blocks: int = Field(default=2048, gt=1, le=8192)
    candidate_block_size: int = Field(default=8, gt=0, le=64)
    n_routed_experts: _Experts = 384
    n_shared_experts: Small = 1
    num_experts_per_tok: _Picks = 6
    moe_intermediate_size: Size = 2304
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.5
    hc_mult: int = Field(default=4, gt=1, le=8)
    hc_sinkhorn_iters: Small = 20
    hc_eps: Positive = 1e-6
    engram_layer_ids: list[NonNegativeInt] = []
    engram_num_embeddings: list[int] | None = None
    engram_max_ngram_size: int = Field(default=4, gt=1, le=8)
    engram_vocab_size: int = Field(default=16_000_000, gt=1, le=2**31)
    engram_n_heads: Small = 8
    engram_head_dim: Small = 256
    engram_pad_token_id: NonNegativeInt = 2
    engram_compressed_vocab_size: Size = 99092


class _PublishedDspark(BaseModel):
    num_nextn_predict_layers: Small = 3
    dspark_target_layer_ids: list[NonNegativeInt] = Field(min_length=1)
    dspark_noise_token_id: NonNegativeInt = 128799
    dspark_markov_rank: Small = 256
    dspark_n_routed_experts: _Experts = 128
    dspark_num_experts_per_tok: _Picks = 3


KEYS = (*_Published.model_fields, *_PublishedDspark.model_fields, *_UNIMPLEMENTED, "dspark_block_size")


def read_config(spec: ModelSpec) -> DecoderConfig:
    origin = spec.origin
    refuse_unimplemented(spec.config, origin, _UNIMPLEMENTED)
    published = validated(_Published, spec.config, f"{origin}: ")
    width, rotary = published.moe_intermediate_size, published.qk_rope_head_dim
    sizes = (published.n_routed_experts, published.num_experts_per_tok, width, published.n_shared_experts * width)
    experts = ExpertShape(*sizes, published.norm_topk_prob, True, published.routed_scaling_factor, "sqrtsoftplus")
    layers = zip(_reaches(published, origin), _engram_primes(published, origin), strict=True)
    config = DecoderConfig(
        hidden=published.hidden_size,
        intermediate=width,
        layers=tuple(Layer(experts=True, ngram_primes=primes, reach=reach) for reach, primes in layers),
        attention=_attention(published, spec),
        vocabulary=published.vocab_size,
        max_positions=published.max_position_embeddings,
        norm_eps=published.rms_norm_eps,
        tied=False,
        rope_frequencies=tuple(plain_frequencies(published.rope_theta, rotary).tolist()),
        far_frequencies=_far_frequencies(published, origin),
        gate_limit=published.swiglu_limit,
        experts=checked_experts(experts, origin),
        blending=BlendShape(published.hc_mult, published.hc_sinkhorn_iters, published.hc_eps, carried=True),
        engram=_engram(published, spec) if published.engram_layer_ids else None,
        prefix="",
    )
    return replace(config, dspark=_dspark(config, experts, spec)) if spec.draft_block else config


def _attention(published: _Published, spec: ModelSpec) -> WindowShape:
    shape = WindowShape(
        heads=published.num_attention_heads,
        head_size=published.head_dim,
        query_rank=published.q_lora_rank,
        output_groups=published.o_groups,
        output_rank=published.o_lora_rank,
        window=published.sliding_window,
        selector_heads=published.index_n_heads,
        selector_head_size=published.index_head_dim,
        budget=published.index_topk,
        candidate_blocks=published.candidate_topk_blocks,
        candidate_block=published.candidate_block_size,
        rounds_caches=spec.rounds_caches,
    )
    if shape.heads % shape.output_groups:
        fault = f"o_groups is {shape.output_groups}; it must divide num_attention_heads, which is {shape.heads}"
    elif published.qk_rope_head_dim > min(shape.head_size, shape.selector_head_size):
        fault = f"qk_rope_head_dim is {published.qk_rope_head_dim}; it may not exceed head_dim or index_head_dim"
    elif (shape.candidate_blocks - 1) * shape.candidate_block < shape.budget:
        fault = f"candidate_topk_blocks is {shape.candidate_blocks}; all but one of them must hold index_topk entries"
    else:
        return shape
    raise CheckpointError(f"{spec.origin}: {fault}")


def _far_frequencies(published: _Published, origin: str) -> tuple[float, ...]:
    given = published.rope_scaling or {}
    yarn = validated(_Yarn, {"rope_type": given.get("type", "yarn")} | given, f"{origin}: rope_scaling.")
    scaling = (yarn.factor, yarn.beta_slow, yarn.beta_fast, yarn.original_max_position_embeddings)
    return tuple(yarn_frequencies(published.compress_rope_theta, published.qk_rope_head_dim, *scaling).tolist())


def _reaches(published: _Published, origin: str) -> list[Reach]:
    count, ratios = published.num_hidden_layers, published.compress_ratios
    if len(ratios) < count:
        raise CheckpointError(f"{origin}: compress_ratios has {len(ratios)} entries, and num_hidden_layers is {count}")
    reaches, shared, nominated = [], 0, 0  # the groups of the last compressed past, and of the candidates
    for index, group in enumerate(ratios[:count]):
        compresses, selects = index in published.kv_source_layer_ids, index in published.index_source_layer_ids
        reach = Reach(group, compresses, selects, nominates=index == published.candidate_source_layer_id)
        shared, nominated = group if compresses else shared, group if reach.nominates else nominated
        if group and PAGE_TOKENS % group:
            fault = f"it must divide {PAGE_TOKENS}"
        elif (compresses or reach.nominates) and not selects:
            fault = "as the source of entries or candidates, that layer must be in index_source_layer_ids"
        elif selects and not group:
            fault = "such a layer has only its window, and cannot be in index_source_layer_ids"
        elif group and group != shared:
            fault = "the nearest of kv_source_layer_ids at or before that layer must have the same ratio"
        elif selects and nominated not in (0, group):
            fault = "the layer whose candidates it chooses among has another ratio"
        else:
            reaches.append(reach)
            continue
        raise CheckpointError(f"{origin}: compress_ratios has {group} for layer {index}; {fault}")
    return reaches


def _engram_primes(published: _Published, origin: str) -> list[tuple[int, ...]]:
    """For each layer."""
    primes, heads = (
        primes_from(published.engram_vocab_size),
        (published.engram_max_ngram_size - 1) * published.engram_n_heads,
    )
    dealt = {layer: tuple(itertools.islice(primes, heads)) for layer in published.engram_layer_ids}
    rows = [sum(own) for own in dealt.values()]
    if published.engram_num_embeddings not in (None, rows):
        raise CheckpointError(
            f"{origin}: engram_num_embeddings is {published.engram_num_embeddings}, but engram_vocab_size and "
            f"engram_layer_ids imply {rows}"
        )
    return [dealt.get(index, ()) for index in range(published.num_hidden_layers)]


def _engram(published: _Published, spec: ModelSpec) -> EngramShape:
    classes, vocabulary, pad = (
        published.engram_compressed_vocab_size,
        published.vocab_size,
        published.engram_pad_token_id,
    )
    if pad >= vocabulary:
        raise CheckpointError(f"{spec.origin}: engram_pad_token_id is {pad}, and vocab_size is {vocabulary}")
    if spec.token_classes and (found := max(spec.token_classes) + 1) != classes:
        raise CheckpointError(
            f"{spec.origin}: engram_compressed_vocab_size is {classes}, but the tokenizer's tokens come to {found}; "
            "the Engram tables work only with the tokenizer that they were trained with"
        )
    # Ids that have no token, as all are under random weights with no tokenizer, only have to stay within the classes.
    token_classes = (*spec.token_classes, *(token % classes for token in range(len(spec.token_classes), vocabulary)))
    sizes = (published.engram_max_ngram_size, published.engram_n_heads, published.engram_head_dim)
    return EngramShape(*sizes, pad, classes, token_classes)


def _dspark(target: DecoderConfig, experts: ExpertShape, spec: ModelSpec) -> OwnDspark:
    own = validated(_PublishedDspark, spec.config, f"{spec.origin}: ")
    limits = {
        "dspark_target_layer_ids": (max(own.dspark_target_layer_ids), "num_hidden_layers", len(target.layers)),
        "dspark_noise_token_id": (own.dspark_noise_token_id, "vocab_size", target.vocabulary),
    }
    for key, (found, other, limit) in limits.items():
        if found >= limit:
            raise CheckpointError(f"{spec.origin}: {key} names {found}, and {other} is {limit}")
    experts = replace(experts, experts=own.dspark_n_routed_experts, chosen=own.dspark_num_experts_per_tok)
    layers = (Layer(experts=True),) * own.num_nextn_predict_layers
    config = replace(target, layers=layers, experts=checked_experts(experts, spec.origin), engram=None)
    block = BlockShape(spec.draft_block, own.dspark_noise_token_id, 0, own.dspark_markov_rank, "vanilla", "with_markov")
    return OwnDspark(config, tuple(own.dspark_target_layer_ids), block)
