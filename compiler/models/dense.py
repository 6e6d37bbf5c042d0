"""The dense decoder: Llama, Mistral, Qwen2 and Qwen3. Their biases and head norms follow from the weight table."""

from recipec.compiler.blocks import Blocks
from recipec.compiler.models.dense_config import DenseConfig
from recipec.schema.buffers import Buffer


def body(net: Blocks, config: DenseConfig) -> Buffer:
    """From tokens to the residual stream after the last layer."""
    eps = config.norm_eps
    angles = net.rope_angles("rope_frequencies")
    x = net.embed("embedding")
    for index in range(config.layers):
        layer = net.within(f"layers.{index}")
        qkv = layer.linear(layer.rms_norm(x, "attention_norm", eps), "qkv")
        x = layer.add(x, layer.linear(layer.attention(qkv, angles, config.kv_heads, eps), "o"))
        wide = layer.linear(layer.rms_norm(x, "mlp_norm", eps), "gate_up")
        x = layer.add(x, layer.linear(layer.swiglu(wide), "down"))
    return x


def head(net: Blocks, config: DenseConfig, x: Buffer, result: str | None) -> Buffer:
    return net.logits(net.rms_norm(x, "norm", config.norm_eps), "embedding" if config.tied else "head", result)
