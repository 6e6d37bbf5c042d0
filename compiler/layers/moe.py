"""The mixture of experts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from recipec import ops
from recipec.compiler.ir.weight_table import Part, Split, Weight, WeightTable
from recipec.compiler.layers.base import Argument, Blocks, Op
from recipec.compiler.layers.mlp import mlp_weights
from recipec.compiler.layers.tables import Tables, stacked, vector, within
from recipec.schema.buffers import Buffer

# Up to both of these, each block of the first matmul routes the rows itself, and the last sums the experts.
_FEW_ROWS, _FEW_PAIRS = 4, 32
_UNSORTED_ROWS = 32  # up to here each block of a matmul finds its own pairs, which saves the sort's launch


Scoring = Literal["sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class ExpertShape:
    experts: int
    chosen: int  # for each token
    width: int
    shared_width: int  # 0: no shared expert
    renormalized: bool  # the chosen experts' probabilities are scaled to sum to 1
    biased: bool = False  # scores take no softmax, the choice adds a bias to them, and a shared expert has no gate
    scale: float = 1.0  # of the chosen experts' shares
    scoring: Scoring = "sigmoid"  # if it is biased
    logit_scale: float | None = None  # before the softmax
    activation: str = "gated"  # of the routed experts: the switch of an epilogue in `ops.matmul.fused`


class _Routing(NamedTuple):
    logits: Buffer
    chosen: Buffer
    shares: Buffer
    preference: Buffer | None


def mixture_weights(tables: Tables, module: str, shape: ExpertShape) -> WeightTable:
    return _routing_weights(tables, module, shape) | expert_weights(tables, module, shape)


def expert_weights(tables: Tables, module: str, shape: ExpertShape) -> WeightTable:
    width = Split("moe_intermediate_size", shape.width)

    def of_all(fused: str, matrices: Sequence[str], part_of: Callable[[str, Split], Part]) -> Weight:
        names = itertools.product(range(shape.experts), matrices)
        parts = [part_of(f"{module}.experts.{expert}.{matrix}", width) for expert, matrix in names]
        rows, inputs = parts[0].shape
        whole = Part(f"{module}.experts.{fused}", (shape.experts, len(matrices) * rows, inputs))
        return replace(stacked(*parts, quant="bulk"), fused=whole, experts=shape.experts)

    return {
        "experts.gate_up": of_all("gate_up_proj", tables.MLP[:2], tables.rows),
        "experts.down": tables.quiet(of_all("down_proj", tables.MLP[2:], tables.columns)),
    }


def _routing_weights(tables: Tables, module: str, shape: ExpertShape) -> WeightTable:
    """Declares the router and any shared expert."""
    router = Part(f"{module}.gate.weight", (shape.experts, tables.hidden))
    if shape.biased:
        preference = vector(f"{module}.gate.{tables.ROUTER_BIAS}", shape.experts, random_mean=0.0)
        shared = mlp_weights(tables, f"{module}.shared_experts", Split("moe_intermediate_size", shape.shared_width))
        return {"router": stacked(router), "preference": preference} | within("shared", shared)
    if not shape.shared_width:
        return {"router": stacked(router)}
    gate = Part(f"{module}.shared_expert_gate.weight", (1, tables.hidden))
    width = Split("shared_expert_intermediate_size", shape.shared_width)
    return {"router": stacked(router, gate)} | within("shared", mlp_weights(tables, f"{module}.shared_expert", width))


def mixture(
    layer: Blocks, x: Buffer, shape: ExpertShape, limit: float | None = None, routed_by: Buffer | None = None
) -> Buffer:
    """The router reads `routed_by`, or else `x`. Any weight named `expert_scales` multiplies the shares."""
    logits = layer.scratch("logits", layer.outputs("router"), "float32")
    layer.multiply(routed_by or x, "router", logits, bias=layer.weight_if_any("router_bias"))
    chosen = layer.scratch("chosen", shape.chosen, "int32")
    shares = layer.scratch("shares", shape.chosen + bool(shape.shared_width), "float32")
    routing = _Routing(logits, chosen, shares, layer.weight("preference") if shape.biased else None)
    # Weights in activation order need a launch that gathers their inputs by `chosen`.
    reordered = any(layer.segments(weight)[0].order for weight in ("experts.gate_up", "experts.down"))
    few = layer.rows.capacity <= min(_FEW_ROWS, _FEW_PAIRS // shape.chosen) and not reordered
    return (_mix_few_rows if few else _mix_many_rows)(layer, x, shape, limit, routing)


def _mix_few_rows(layer: Blocks, x: Buffer, shape: ExpertShape, limit: float | None, routing: _Routing) -> Buffer:
    """Each block of the first matmul works out its experts from the logits.

    Each matmul of a shared expert follows an op that it does not depend on, so the fusion pass can join them.
    """
    shared = _shared_inner(layer, x, shape, limit)
    arrivals = layer.graph.scratch(f"{layer.scope}.arrivals", (-(-x.shape[1] // ops.moe.ARRIVAL_COLUMNS),), "int32")
    options = routing._asdict() | _routing_options(layer, shape)
    inner = _gate_up(layer, ops.moe.route_and_multiply, shape, x=x, limit=limit, arrivals=arrivals, **options)
    unrounded = layer.scratch("shared.down", x.shape[1], "float32") if shared else None
    if shared and unrounded:
        layer.multiply(shared, "shared.down", unrounded)
    out, down = layer.scratch("mixture", x.shape[1]), _expert_operands(layer, "experts.down", shape)
    known = {"chosen": routing.chosen, "shares": routing.shares, "arrivals": arrivals}
    layer.graph.emit(ops.moe.multiply_and_sum, x=inner, **down, **known, shared=unrounded, out=out)
    return out


def _mix_many_rows(layer: Blocks, x: Buffer, shape: ExpertShape, limit: float | None, routing: _Routing) -> Buffer:
    logits, chosen, shares, preference = routing
    options = _routing_options(layer, shape)
    options |= {"count": layer.rows.count, "experts": shape.experts}
    layer.graph.emit(ops.moe.route, logits=logits, chosen=chosen, shares=shares, bias=preference, **options)
    known = {"chosen": chosen} | (_sort(layer, chosen, shape) if layer.rows.capacity > _UNSORTED_ROWS else {})
    # While this runs, the next launch already knows its experts and fetches their weights.
    shared = _shared_inner(layer, x, shape, limit)
    inner = _gate_up(layer, ops.moe.expert_linear, shape, x=x, limit=limit, **known)
    routed = _for_pairs(layer, "experts.down", shape, x.shape[1])
    layer.graph.emit(
        ops.moe.expert_linear, x=inner, **_expert_operands(layer, "experts.down", shape), **known, out=routed
    )
    if shared is None:
        return layer.apply(ops.moe.sum_experts, "mixture", x.shape[1], routed=routed, shares=shares)
    (down,) = layer.segments("shared.down")
    return layer.apply(
        ops.matmul.linear.linear, "mixture", x.shape[1], x=shared, **down.operands, routed=routed, shares=shares
    )


def _shared_inner(layer: Blocks, x: Buffer, shape: ExpertShape, limit: float | None) -> Buffer | None:
    return layer.swiglu(layer.linear(x, "shared.gate_up"), limit) if shape.shared_width else None


def _routing_options(layer: Blocks, shape: ExpertShape) -> dict[str, Argument]:
    return {
        "renormalized": shape.renormalized,
        "expert_scales": layer.weight_if_any("expert_scales"),
        "scale": shape.scale,
        "logit_scale": shape.logit_scale,
        "scoring": shape.scoring if shape.biased else None,
    }


def _sort(layer: Blocks, chosen: Buffer, shape: ExpertShape) -> dict[str, Buffer]:
    lists = {
        "members": layer.graph.scratch(f"{layer.scope}.members", (shape.experts, layer.rows.capacity), "int32"),
        "sizes": layer.graph.scratch(f"{layer.scope}.sizes", (shape.experts,), "int32"),
    }
    layer.graph.emit(ops.moe.sort_pairs, chosen=chosen, count=layer.rows.count, **lists)
    return lists


def _gate_up(layer: Blocks, op: Op, shape: ExpertShape, **arguments: Argument) -> Buffer:
    inner = _for_pairs(layer, "experts.gate_up", shape, layer.outputs("experts.gate_up") // shape.experts // 2)
    arguments |= _expert_operands(layer, "experts.gate_up", shape) | {shape.activation: True}
    layer.graph.emit(op, **arguments, out=inner)
    return inner


def _for_pairs(layer: Blocks, label: str, shape: ExpertShape, columns: int) -> Buffer:
    return layer.graph.scratch(f"{layer.scope}.{label}", (layer.rows.capacity * shape.chosen, columns))


def _expert_operands(layer: Blocks, weight: str, shape: ExpertShape) -> dict[str, Argument]:
    (matrix,), bias, ranks = layer.segments(weight), layer.weight_if_any(f"{weight}_bias"), layer.graph.ranks
    share = 1 / ranks if bias and weight == "experts.down" and ranks > 1 else None
    return {**matrix.operands, "bias": bias, "bias_share": share, "count": layer.rows.count, "experts": shape.experts}
