"""Passes that shorten a graph's op list without changing what it computes, apart from rounding less often."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations

from recipec.compiler.ir.graph import Graph
from recipec.ops.matmul import fused, pairs
from recipec.schema.buffers import Buffer
from recipec.schema.program import Op

_SQUARE_ROWS = 16  # sums of squares have room for whole tiles of rows, so that kernels read them unmasked
# These see whole rows, so they can finish a norm themselves.
_BY_ROWS = ("sum_ranks", "convolve_block", "add_normed")
_EXPERT_MATMULS = ("expert_linear", "route_and_multiply")
# These have the two halves of a split norm.
_STARTING_NORMS = ("linear", "sum_experts", "multiply_and_sum")
_FINISHING_NORMS = ("linear", *_EXPERT_MATMULS)
LAST_BLOCK_ROWS = 2  # that a matmul's last block finishes, one after the other; more are quicker in their own launch


def drop_unused(graph: Graph) -> None:
    """Drops ops that only write scratch which nothing reads, such as the tail of a draft model's prefill."""
    needed: set[str] = set()
    kept = []
    for op in reversed(graph.ops):
        if any(name in needed or graph[name].kind != "scratch" for name in op.writes.values()):
            needed.update(op.reads.values())
            kept.append(op)
    graph.ops = kept[::-1]


def fuse(graph: Graph) -> None:
    """Folds activations, RoPE, residuals and norms into the matmuls or sums around them, and injections into norms."""
    _Fusion(graph).run()


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.arrivals: Buffer | None = None  # see `fused.add_normed`
        self.ops: dict[int, Op] = dict(enumerate(graph.ops))
        self.writer = {name: index for index, op in self.ops.items() for name in op.writes.values()}
        self.routing_logits = {op.reads["logits"] for op in graph.ops if op.name == "route_and_multiply"}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for index, op in self.ops.items():
            for name in op.reads.values():
                self.readers[name].append(index)

    def run(self) -> None:
        rules: dict[str, Callable[[int, Op], None]] = {
            **{own.activation: partial(self.fold_activation, own) for own in fused.EPILOGUES if own.activation},
            "rope_store": self.fold_rope,
            "add": self.fold_residual,
            "add_normed": self.fold_normed,
            "rms_norm": self.fold_norm,
            "join_rows": self.fold_into_join,
            "norm_streams": self.join_injection,
            "norm_and_mix_streams": self.join_injection,
            "collapse_streams": self.join_injection,
        }
        for index in list(self.ops):
            if rule := rules.get(self.ops[index].name):
                rule(index, self.ops[index])
        for index, op in list(self.ops.items()):
            if op.name in _EXPERT_MATMULS and "squares" in op.reads:
                self.hand_on_squares(index)
        for first, second in pairwise(list(self.ops)):
            if first in self.ops:
                self.join_matmuls(first, second)
        self.graph.ops = list(self.ops.values())
        if self.arrivals:
            self.graph.zero_at_start(self.arrivals)

    def fold_activation(self, epilogue: fused.Fused, index: int, activation: Op) -> None:
        if (at := self.open_matmul(activation.reads["x"], epilogue.name, sole_reader=index)) is not None:
            attributes = self.ops[at].attributes | activation.attributes | {epilogue.switch: True}
            self.ops[at] = replace(self.ops[at], attributes=attributes)
            self.redirect(at, index)

    def fold_rope(self, index: int, rope: Op) -> None:
        """A tile holds too little of a head to norm it. The joined op gives the bits that the pair would."""
        at, graph = self.open_matmul(rope.reads["qkv"], "rope_store", sole_reader=index), self.graph
        if at != index - 1 or "q_norm" in rope.reads:
            return
        matmul, queries, cache = self.ops[at], graph[rope.writes["queries"]], graph[rope.writes["cache"]]
        if cache.arena != "pages" or cache.dtype != queries.dtype:  # the epilogue knows neither rings nor FP8
            return
        _, kv_heads, _, size = cache.shape
        only_heads = graph[rope.reads["qkv"]].shape[1] == queries.shape[1] + 2 * kv_heads * size
        if only_heads and graph[rope.reads["angles"]].shape[1] == size:  # and not partial RoPE
            reads = matmul.reads | {name: rope.reads[name] for name in ("angles", "rows", "page_table")}
            self.ops[at] = replace(matmul, reads=reads, writes={"out": queries.name, "cache": cache.name})
            del self.ops[index]

    def fold_residual(self, index: int, add: Op) -> None:
        residual, update = sorted((add.reads["x"], add.reads["y"]), key=lambda name: self.writer.get(name, -1))
        at = self.open_matmul(update, "add_residual", sole_reader=index, kinds=(*_STARTING_NORMS, *_BY_ROWS))
        if at is not None:
            self.extend(at, {"residual": residual}, {})
            self.redirect(at, index)

    def fold_normed(self, index: int, add: Op) -> None:
        at = self.open_matmul(add.reads["x"], "add_normed", sole_reader=index, kinds=("linear", "sum_ranks"))
        if at is None or self.writer.get(add.reads["stream"], -1) > at:
            return
        op, reads = self.ops[at], {name: buffer for name, buffer in add.reads.items() if name != "x"}
        if op.name == "linear" and self.graph[add.reads["x"]].shape[0] <= LAST_BLOCK_ROWS:
            self.arrivals = self.arrivals or self.graph.scratch("arrivals", (1,), "int32")
            reads["arrivals"] = self.arrivals.name
        self.ops[at] = replace(op, reads=op.reads | reads, attributes=op.attributes | add.attributes)
        self.redirect(at, index)

    def fold_norm(self, index: int, norm: Op) -> None:
        at = self.open_matmul(norm.reads["x"], "start_norm", kinds=_BY_ROWS)
        if at is None or norm.reads["x"] in self.graph.seams:
            self.split_norm(index, norm)
            return
        total = self.ops[at]
        reads, writes = {"norm_weight": norm.reads["weight"]}, {"normed": norm.writes["out"]}
        self.ops[at] = replace(
            total,
            reads=total.reads | reads,
            writes=total.writes | writes,
            attributes=total.attributes | norm.attributes,
        )
        self.writer[norm.writes["out"]] = at
        del self.ops[index]

    def split_norm(self, index: int, norm: Op) -> None:
        """A norm between matmuls becomes an epilogue of one and a prologue of the rest. Others keep their launch."""
        normed = norm.writes["out"]
        users = [self.ops[reader] for reader in self.readers[normed]]
        finishing = (user.name in _FINISHING_NORMS and user.reads["x"] == normed for user in users)
        if not all(finishing) or any("sections" in user.attributes for user in users):
            return
        if norm.reads["x"] in self.graph.seams or not (squares := self.start_norm(norm) or self.share_squares(norm)):
            return
        for reader, user in zip(self.readers[normed], users, strict=True):
            self.ops[reader] = replace(
                user, reads=user.reads | {"squares": squares}, attributes=user.attributes | norm.attributes
            )
        del self.ops[index]

    def hand_on_squares(self, index: int) -> None:
        """Experts have many blocks, which would each sum the squares again. So their router does it for them."""
        experts = self.ops[index]
        route = self.ops[self.writer[experts.buffers["chosen"]]]
        at, squares = self.writer.get(route.reads["logits"]), experts.reads["squares"]
        if at in self.ops and self.ops[at].reads.get("squares") == squares:
            totals = self.graph.scratch(f"{squares}.summed", (1, self.graph[squares].shape[1]), "float32").name
            self.extend(at, {}, {"summed_squares": totals})
            self.extend(index, {"squares": totals}, {})

    def start_norm(self, norm: Op) -> str | None:
        """Returns the buffer of its sums of squares, if the op that writes its input can take its first half."""
        if (at := self.open_matmul(norm.reads["x"], "start_norm", kinds=_STARTING_NORMS)) is None:
            return None
        rows, columns = self.graph[norm.writes["out"]].shape
        shape = (-(-columns // fused.SQUARE_GROUP), -(-rows // _SQUARE_ROWS) * _SQUARE_ROWS)
        squares = self.graph.scratch(f"{norm.reads['weight']}.squares", shape, "float32").name
        self.extend(at, {"norm_weight": norm.reads["weight"]}, {"weighted": norm.writes["out"], "out_squares": squares})
        return squares

    def share_squares(self, norm: Op) -> str | None:
        """The same, if that op is a matmul that already starts another norm of it."""
        at = self.writer.get(name := norm.reads["x"])
        if at not in self.ops or (op := self.ops[at]).name != "linear" or op.writes["out"] != name:
            return None
        free = [prefix for prefix in ("second", "third") if f"{prefix}_weighted" not in op.writes]
        if "out_squares" not in op.writes or not free:
            return None
        self.extend(at, {f"{free[0]}_norm_weight": norm.reads["weight"]}, {f"{free[0]}_weighted": norm.writes["out"]})
        return op.writes["out_squares"]

    def extend(self, at: int, reads: dict[str, str], writes: dict[str, str]) -> None:
        self.ops[at] = replace(self.ops[at], reads=self.ops[at].reads | reads, writes=self.ops[at].writes | writes)

    def fold_into_join(self, index: int, join: Op) -> None:
        """A drafter's step starts by norming a token's embedding and a feature, and putting them side by side."""
        for side in ("x", "y"):
            at = self.writer.get(name := join.reads[side])
            if at not in self.ops or (norm := self.ops[at]).name != "rms_norm" or self.readers[name] != [index]:
                continue
            source, attributes = norm.reads["x"], norm.attributes | join.attributes
            if self.graph[source].shape == self.graph[name].shape and attributes["eps"] == norm.attributes["eps"]:
                reads = join.reads | {side: source, f"{side}_norm": norm.reads["weight"]}
                self.ops[index] = join = replace(join, reads=reads, attributes=attributes)
                del self.ops[at]

    def join_injection(self, index: int, norm: Op) -> None:
        """The joined op still writes the residual, and gives the bits that the pair would."""
        at = self.writer.get(norm.reads["x"])
        if at not in self.ops or self.ops[at].name != "inject" or norm.reads["x"] in self.graph.seams:
            return
        inject = self.ops[at]
        if inject.reads["count"] == norm.reads["count"]:
            reads, writes = norm.reads | inject.reads, norm.writes | inject.writes
            self.ops[at] = replace(norm, phase=inject.phase, reads=reads, writes=writes)
            self.writer[norm.writes["out"]] = at
            del self.ops[index]

    def join_matmuls(self, first: int, second: int) -> None:
        """With few rows, an independent matmul shares the launch of a router, or that of the experts after it."""
        host, side = sorted((self.ops[first], self.ops[second]), key=self.is_router, reverse=True)
        routes = self.is_router(host)
        if side.name != "linear" or not (routes or host.name == "route_and_multiply"):
            return
        orders = permutations((host, side))
        if all(set(one.writes.values()).isdisjoint(other.buffers.values()) for one, other in orders):
            self.ops[first] = replace(
                host,
                name="linear_pair" if routes else host.name,
                reads=host.reads | pairs.as_side(side.reads),
                writes=host.writes | pairs.as_side(side.writes),
                attributes=host.attributes | pairs.as_side(side.attributes),
            )
            del self.ops[second]

    def is_router(self, op: Op) -> bool:
        """Whether it is the matmul whose logits a `route_and_multiply` reads."""
        return op.name == "linear" and op.writes["out"] in self.routing_logits

    def open_matmul(
        self, name: str, epilogue: str, sole_reader: int | None = None, kinds: Container[str] = ("linear",)
    ) -> int | None:
        """The matmul whose output this is, if it can take this epilogue."""
        at = self.writer.get(name)
        if at not in self.ops or self.ops[at].name not in kinds or self.ops[at].writes != {"out": name}:
            return None
        if self.ops[at].attributes.keys() & {"first_column", "sections"}:  # its kernel counts columns within a part
            return None
        if not fused.can_append(self.ops[at].buffers | self.ops[at].attributes, epilogue):
            return None
        if sole_reader is not None and (self.readers[name] != [sole_reader] or self.graph[name].kind != "scratch"):
            return None
        return at

    def redirect(self, matmul: int, folded: int) -> None:
        """Has the matmul write what the folded op wrote, and drops that op."""
        out = self.ops.pop(folded).writes["out"]
        self.ops[matmul] = replace(self.ops[matmul], writes={"out": out})
        self.writer[out] = matmul
