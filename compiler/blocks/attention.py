"""Rotary attention over a layer's paged cache. `ops.attention` says what a `shift` means."""

from recipec import ops
from recipec.compiler.blocks.base import Blocks
from recipec.compiler.blocks.rings import lane_groups
from recipec.compiler.blocks.selection import Selection
from recipec.compiler.models.shapes import AttentionShape
from recipec.ops.registry import OpFunction
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, Buffer
from recipec.schema.errors import CheckpointError


def rope_angles(net: Blocks, frequencies: str, shift: int = 0) -> Buffer:
    table, rows = net.weight(frequencies), net.rows
    out = net.scratch("angles", 2 * table.shape[0], "float32")
    net.graph.emit(
        ops.attention.rope_angles, frequencies=table, rows=rows.table, count=rows.count, out=out, shift=shift or None
    )
    return out


def attention(
    layer: Blocks,
    projected: Buffer,
    angles: Buffer,
    shape: AttentionShape,
    eps: float,
    *,
    shift: int = 0,
    selection: Selection | None = None,
) -> Buffer:
    """Causal attention over this scope's paged cache. Norms each head if the model has `q_norm` and `k_norm`."""
    if angles.shape[1] > shape.head_size:
        raise CheckpointError(
            f"the attention heads have {shape.head_size} dimensions, but RoPE turns {angles.shape[1]}"
        )
    graph, rows = layer.graph, layer.rows
    queries = layer.scratch("queries", shape.heads * shape.head_size)
    operands = {
        "queries": queries,
        "cache": graph.paged_state(f"{layer.scope}.kv", (2, shape.kv_heads, PAGE_TOKENS, shape.head_size)),
        "page_table": graph[records.PAGE_TABLE],
        "rows": rows.table,
    }
    norms = {name: layer.weight_if_any(name) for name in ("q_norm", "k_norm")}
    graph.emit(ops.attention.rope_store, qkv=projected, angles=angles, count=rows.count, eps=eps, **operands, **norms)

    op: OpFunction = ops.attention.attention
    options: dict[str, Buffer | int | None] = {"shift": shift or None}
    if shape.gated:
        options |= {"gates": projected, "first_gate": (shape.heads + 2 * shape.kv_heads) * shape.head_size}
    if selection:
        assert selection.shift == shift, "the selector and the attention must agree on where a row stands"
        assert selection.from_earlier_rows or selection.lanes == rows.lanes, "other rows' selection must be `reused`"
        op = ops.selection.sparse_attention
        chosen_lanes = selection.lanes if selection.from_earlier_rows else None
        options |= {"chosen": selection.chosen, "chosen_lanes": chosen_lanes, "group": selection.group}
    out = layer.scratch("mixed", queries.shape[1])
    for lanes, where in lane_groups(rows):
        graph.emit(op, lanes=rows.lanes, count=rows.count, out=out, **where, prompt=lanes.prompt, **operands, **options)
    return out
