"""Which tokens a stretch of a program works on."""

from dataclasses import dataclass
from typing import Literal

from recipec import ops
from recipec.compiler.graph import Graph
from recipec.schema import records
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class Rows:
    """Packed rows, as `ops.rows.pack_rows` lays them out."""

    table: Buffer  # [capacity, Row.SIZE]
    lanes: Buffer  # [batch, Lane.SIZE]
    count: Buffer  # [1]
    width: int  # rows of one lane, at most

    @property
    def capacity(self) -> int:
        return self.table.shape[0]


def pack_rows(
    graph: Graph, spans: Buffer, select: Literal["inputs", "last", "unabsorbed", "draft"], width: int, step: int = 0
) -> Rows:
    batch = spans.shape[0]
    rows = Rows(
        table=graph.scratch("rows", (batch * width, records.Row.SIZE), "int32"),
        lanes=graph.scratch("lanes", (batch, records.Lane.SIZE), "int32"),
        count=graph.scratch("count", (1,), "int32"),
        width=width,
    )
    graph.emit(
        ops.rows.pack_rows,
        spans=spans,
        text=graph[records.TEXT],
        rows=rows.table,
        lanes=rows.lanes,
        count=rows.count,
        select=select,
        step=step,
    )
    return rows


def gather_rows(graph: Graph, x: Buffer, source: Rows, wanted: Rows) -> Buffer:
    out = graph.scratch("gathered", (wanted.capacity, x.shape[1]), x.dtype)
    graph.emit(ops.rows.gather_rows, x=x, x_lanes=source.lanes, rows=wanted.table, count=wanted.count, out=out)
    return out
