"""The dense decoder: Llama, Mistral, Qwen2 and Qwen3. Their biases and head norms follow from the weight table."""

from recipec.compiler.blocks import Blocks
from recipec.compiler.blocks.attention import attention, rope_angles
from recipec.compiler.models.dense_config import DenseConfig
from recipec.compiler.models.shapes import AttentionShape
from recipec.schema.buffers import Buffer


def body(net: Blocks, config: DenseConfig) -> Buffer:
    """From tokens to the residual stream after the last layer."""
    eps, shape = config.norm_eps, AttentionShape(config.heads, config.kv_heads, config.head_dim)
    angles = rope_angles(net, "rope_frequencies")
    x = net.embed("embedding")
    for index in range(config.layers):
        layer = net.within(f"layers.{index}")
        qkv = layer.linear(layer.rms_norm(x, "attention_norm", eps), "qkv")
        x = layer.add(x, layer.linear(attention(layer, qkv, angles, shape, eps), "o"))
        wide = layer.linear(layer.rms_norm(x, "mlp_norm", eps), "gate_up")
        x = layer.add(x, layer.linear(layer.swiglu(wide), "down"))
    return x


def head(net: Blocks, config: DenseConfig, x: Buffer, result: str | None) -> Buffer:
    return net.logits(net.rms_norm(x, "norm", config.norm_eps), "embedding" if config.tied else "head", result)
