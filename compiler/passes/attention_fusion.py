"""Makes one op of all that a round does between a layer's qkv matmul and its output matmul. No bit of a row changes
with what its graph lets this fold. Sparse and window attention take in only the merge of their KV splits.
"""

import math
from collections import Counter
from dataclasses import replace

from recipec.compiler.ir.graph import Graph
from recipec.schema.program import Op

_ROTATIONS = ("rope_store", "rope_queries")
_ATTENTIONS = ("attention", "sparse_attention", "attend_window")


def fuse_attention(graph: Graph) -> None:
    """Runs after `fusion.fuse`, which leaves to it only the RoPE that no matmul can take."""
    if not (rounds := [op for op in graph.ops if _attends_in_round(op)]):
        return
    queries = max(_count_queries(graph, op) for op in rounds)
    arrivals = graph.scratch("split_arrivals", (queries,), "int32")
    graph.zero_at_start(arrivals)
    fused: list[Op] = []
    readers = Counter(name for op in graph.ops for name in op.reads.values())
    for op in graph.ops:
        if _attends_in_round(op):
            op = replace(op, reads=op.reads | {"arrivals": arrivals.name})
            name = op.reads["queries"]
            rotates = fused[-1].name in _ROTATIONS and fused[-1].writes["queries"] == name
            if op.name == "attention" and rotates and readers[name] == 1:
                op = _joined(fused.pop(), op)
        fused.append(op)
    graph.ops = fused


def _attends_in_round(op: Op) -> bool:
    return op.name in _ATTENTIONS and not op.attributes["prompt"]


def _count_queries(graph: Graph, attention: Op) -> int:
    entries = attention.reads.get("entries") or attention.reads["cache"]
    return math.prod(graph[attention.writes["out"]].shape) // graph[entries].shape[-1]


def _joined(rope: Op, attention: Op) -> Op:
    reads = {name: buffer for name, buffer in (rope.reads | attention.reads).items() if name != "queries"}
    borrows = {} if "cache" in rope.writes else {"borrows": True}
    return replace(
        attention,
        name="rope_attention",
        reads=reads,
        writes=attention.writes | {"cache": reads["cache"]},
        attributes=rope.attributes | attention.attributes | borrows,
    )
