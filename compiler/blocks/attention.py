"""Rotary attention over a layer's paged cache."""

from dataclasses import asdict

from recipec import ops
from recipec.compiler.blocks.base import Blocks
from recipec.compiler.models.shapes import AttentionShape
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, Buffer


def rope_angles(net: Blocks, frequencies: str) -> Buffer:
    table = net.weight(frequencies)
    out = net.scratch("angles", 2 * table.shape[0], "float32")
    net.graph.emit(ops.attention.rope_angles, frequencies=table, rows=net.rows.table, count=net.rows.count, out=out)
    return out


def attention(layer: Blocks, projected: Buffer, angles: Buffer, shape: AttentionShape, eps: float) -> Buffer:
    """Causal attention over this scope's paged cache. Norms each head if the model has `q_norm` and `k_norm`."""
    graph, rows = layer.graph, layer.rows
    queries = layer.scratch("queries", shape.heads * shape.head_size)
    paged = {
        "queries": queries,
        "cache": graph.paged_state(f"{layer.scope}.kv", (2, shape.kv_heads, PAGE_TOKENS, shape.head_size)),
        "page_table": graph[records.PAGE_TABLE],
        "rows": rows.table,
    }
    norms = {name: layer.weight_if_any(name) for name in ("q_norm", "k_norm")}
    graph.emit(ops.attention.rope_store, qkv=projected, angles=angles, count=rows.count, eps=eps, **paged, **norms)
    out, first_lane = layer.scratch("mixed", queries.shape[1]), 0
    for lanes in rows.layout:
        graph.emit(
            ops.attention.attention,
            lanes=rows.lanes,
            count=rows.count,
            out=out,
            first_lane=first_lane,
            **asdict(lanes),
            **paged,
        )
        first_lane += lanes.batch
    return out
