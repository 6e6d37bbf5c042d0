"""Rotary attention over paged keys and values. A layer's `cache` is [page, 2, key head, PAGE_TOKENS, head size]."""

import torch

from recipec.ops.layers import normalized
from recipec.ops.registry import In, MaybeIn, Out, op
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from recipec.schema.records import Row


@op
def rope_angles(frequencies: In, rows: In, count: In, out: Out) -> None:
    """Each row's cosines, then its sines. Every layer shares them."""
    live = int(count)
    angles = rows[:live, Row.POSITION, None].float() * frequencies
    out[:live] = torch.cat([angles.cos(), angles.sin()], dim=1)


@op
def rope_store(
    qkv: In,
    angles: In,
    rows: In,
    count: In,
    page_table: In,
    queries: Out,
    cache: Out,
    q_norm: MaybeIn = None,
    k_norm: MaybeIn = None,
    *,
    eps: float = 0.0,
) -> None:
    """Splits a row into query, key and value heads, norms and rotates the first two, and caches the last two."""
    live = int(count)
    _, _, kv_heads, _, size = cache.shape
    heads = queries.shape[1] // size
    split = qkv[:live].float().view(live, heads + 2 * kv_heads, size)
    turning, values = split[:, :-kv_heads], split[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        turning = normalized(turning, torch.cat([q_norm.expand(heads, size), k_norm.expand(kv_heads, size)]), eps)
    cos, sin = angles[:live, None].chunk(2, dim=-1)
    low, high = turning.chunk(2, dim=-1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    queries[:live] = turned[:, :heads].flatten(1)
    position = rows[:live, Row.POSITION]
    page = page_table[rows[:live, Row.SLOT], position // PAGE_TOKENS]
    cache[page, :, :, position % PAGE_TOKENS] = torch.stack([turned[:, heads:], values], dim=1).to(cache.dtype)


@op
def attention(
    queries: In,
    cache: In,
    page_table: In,
    rows: In,
    lanes: In,
    count: In,
    out: Out,
    *,
    first_lane: int,
    batch: int,
    width: int,
    prompt: bool,
) -> None:
    """Each row of `batch` lanes attends to its request's positions up to its own. A lane has at most `width` rows.

    `prompt` says that they are prefill chunks, which changes the kernels and not the result.
    """
    size = cache.shape[-1]
    for slot, first, length, position in lanes[first_lane : first_lane + batch].tolist():
        if not length:
            continue
        end = position + length
        pages = page_table[slot, : pages_for(end)].tolist()
        keys, values = torch.cat([cache[page] for page in pages], dim=2)[:, None, :, :end].float()
        visible = torch.arange(end) <= torch.arange(position, end)[:, None]
        heads = queries[first : first + length].float().view(1, length, -1, size).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, keys, values, visible, enable_gqa=True)
        out[first : first + length] = mixed[0].transpose(0, 1).flatten(1)
