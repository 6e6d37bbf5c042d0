"""Joins a model's config and weights to its forward pass."""

from dataclasses import dataclass

from recipec.compiler.blocks import Blocks
from recipec.compiler.graph import Graph
from recipec.compiler.models import Model, dense
from recipec.compiler.rows import Rows
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class Network:
    model: Model

    def body(self, graph: Graph, rows: Rows) -> Buffer:
        """Consumes the rows into the model's state, and returns what `head` needs of each."""
        x = dense.body(Blocks(graph, rows, self.model.role), self.model.config)
        graph.seams.add(x.name)  # some programs gather or save these rows first, and all must round alike
        return x

    def head(self, graph: Graph, rows: Rows, x: Buffer, result: str | None = None) -> Buffer:
        return dense.head(Blocks(graph, rows, self.model.role), self.model.config, x, result)
