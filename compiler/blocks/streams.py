"""Hyperconnections: a residual of several streams, which each block reads as a mix and adds to with a gain."""

from dataclasses import dataclass, replace

from recipec import ops
from recipec.compiler.blocks.base import Blocks
from recipec.compiler.models.shapes import StreamShape
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class Mixed:
    x: Buffer  # [rows, hidden]: the block's input
    gains: Buffer | None  # float32 [rows, streams]; a final mixer has none


def spread(net: Blocks, x: Buffer, shape: StreamShape) -> Buffer:
    """A residual whose streams are all `x`."""
    return net.apply(ops.streams.spread_rows, "streams", shape.streams * x.shape[1], x=x)


def mix(net: Blocks, residual: Buffer, shape: StreamShape, eps: float) -> Mixed:
    """Reads the weights `norm`, `up` and `down`, whose rows past the rank, if any, make the gains."""
    columns, down, up = residual.shape[1], net.weight("down"), net.weight("up")
    assert up.shape == (columns, shape.rank), f"{up.name} does not suit {shape}"
    assert down.shape[0] - shape.rank in (0, shape.streams), f"{down.name} does not suit {shape}"
    normed = net.apply(
        ops.streams.norm_streams, "norm", columns, x=residual, weight=net.weight("norm"), streams=shape.streams, eps=eps
    )
    gains = net.scratch("gains", shape.streams, "float32") if down.shape[0] > shape.rank else None
    x = net.apply(ops.streams.mix_streams, "mix", columns // shape.streams, x=normed, down=down, up=up, gains=gains)
    return Mixed(x, gains)


def inject(net: Blocks, residual: Buffer, y: Buffer, mixed: Mixed) -> Buffer:
    """Adds `y`, the output of the block that read `mixed`."""
    assert mixed.gains is not None, "a final mixer has no gains to inject with"
    out = net.scratch("streams", residual.shape[1])
    net.graph.emit(ops.streams.inject, x=residual, update=y, gains=mixed.gains, count=net.rows.count, injected=out)
    return out


def feed_back(net: Blocks, residual: Buffer, embedding: Buffer, shape: StreamShape, weight: str) -> Buffer:
    """A residual in which each stream is the product of `weight` with that stream, plus the embedding."""
    rows, capacity = net.rows, net.rows.capacity * shape.streams
    count = net.graph.scratch("stream_count", (1,), "int32")
    # A product asks only how many rows there are, so the streams need no entries in the table.
    table = replace(rows.table, shape=(capacity, rows.table.shape[1]))
    by_stream = replace(net, rows=replace(rows, table=table, count=count))
    split = by_stream.scratch("split", embedding.shape[1])
    net.graph.emit(ops.streams.split_streams, x=residual, count=rows.count, out=split, out_count=count)
    projected = by_stream.linear(split, weight)
    return net.apply(ops.streams.spread_rows, "streams", residual.shape[1], x=embedding, split=projected)


def join(net: Blocks, a: Buffer, b: Buffer) -> Buffer:
    """Two rows side by side."""
    return net.apply(ops.streams.join_rows, "joined", a.shape[1] + b.shape[1], x=a, y=b)
