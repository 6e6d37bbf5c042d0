"""The pass of `model.prefill_activations: fp8`."""

from dataclasses import replace

from recipec.compiler.ir.graph import Graph
from recipec.schema.layouts import LAYOUTS


def multiply_in_fp8(graph: Graph, first: int = 0) -> None:
    """Has each dense matmul whose weight is E4M3, from the op `first` on, round its inputs to that too."""
    for index, op in enumerate(graph.ops[first:], first):
        is_dense = op.name == "linear" and "sections" not in op.attributes
        if is_dense and LAYOUTS[str(op.attributes.get("layout", "plain"))].code == "e4m3":
            graph.ops[index] = replace(op, attributes=op.attributes | {"in_fp8": True})
