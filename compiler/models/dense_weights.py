"""A dense decoder's logical weights, and their names in a checkpoint. Matrices are [out, in]."""

from recipec.compiler.models.dense_config import DenseConfig
from recipec.compiler.weight_table import Part, Weight, WeightTable
from recipec.schema.shards import StoredTensor

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_ROTARY_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def dense_weights(config: DenseConfig) -> WeightTable:
    table_shape = (config.vocabulary, config.hidden)
    table = {
        "embedding": _stacked(Part(_EMBEDDING, table_shape)),
        "rope_frequencies": Weight((config.head_dim // 2,), values=config.rope_frequencies, dtype="float32"),
    }
    for index in range(config.layers):
        layer = _layer(config, f"model.layers.{index}")
        table |= {f"layers.{index}.{name}": weight for name, weight in layer.items()}
    table["norm"] = _norm("model.norm", config.hidden)
    if not config.tied:
        table["head"] = _stacked(Part(_HEAD, table_shape))
    return table


def dense_tensors(config: DenseConfig, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A checkpoint's tensors without those that only repeat something else."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_ROTARY_BUFFERS)}
    if config.tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))  # some savers keep only the head of a tied pair
    return tensors


def _layer(config: DenseConfig, layer: str) -> WeightTable:
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    gate_up = {f"{mlp}.gate_proj": config.intermediate, f"{mlp}.up_proj": config.intermediate}

    table = {"attention_norm": _norm(f"{layer}.input_layernorm", config.hidden)}
    table |= _linear("qkv", qkv, config.hidden, config.qkv_bias)
    if config.qk_norm:
        table |= {name: _norm(f"{attention}.{name}", config.head_dim) for name in ("q_norm", "k_norm")}
    table |= _linear("o", {f"{attention}.o_proj": config.hidden}, queries, config.o_bias)
    table["mlp_norm"] = _norm(f"{layer}.post_attention_layernorm", config.hidden)
    table |= _linear("gate_up", gate_up, config.hidden, config.mlp_bias)
    table |= _linear("down", {f"{mlp}.down_proj": config.hidden}, config.intermediate, config.mlp_bias)
    return table


def _linear(name: str, rows_by_module: dict[str, int], inputs: int, bias: bool) -> WeightTable:
    modules = rows_by_module.items()
    table = {name: _stacked(*(Part(f"{module}.weight", (rows, inputs)) for module, rows in modules))}
    if bias:
        table[f"{name}_bias"] = _stacked(*(Part(f"{module}.bias", (rows,)) for module, rows in modules))
    return table


def _norm(module: str, size: int) -> Weight:
    return Weight((size,), (Part(f"{module}.weight", (size,)),), random_mean=1.0)


def _stacked(*parts: Part) -> Weight:
    return Weight((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts)
