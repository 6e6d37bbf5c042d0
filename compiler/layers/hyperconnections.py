"""Hyperconnections: a residual of several streams, which each block reads as a mix and adds to with a gain."""

from dataclasses import dataclass, replace

from recipec import ops
from recipec.compiler.ir.weight_table import Part, WeightTable
from recipec.compiler.layers.base import Blocks
from recipec.compiler.layers.tables import Tables, stacked, vector
from recipec.schema.buffers import Buffer


@dataclass(frozen=True)
class HyperconnectionShape:
    """Hyperconnections. A residual row holds its streams one after another."""

    streams: int
    rank: int


@dataclass(frozen=True)
class MhcShape:
    """Manifold-constrained hyperconnections, which also blend the streams by a doubly stochastic matrix."""

    streams: int
    iterations: int  # of Sinkhorn's scaling
    eps: float
    carried: bool = False  # a block reads the streams by the shares that the block before it worked out


@dataclass(frozen=True)
class Mixed:
    x: Buffer  # [rows, hidden]: the block's input
    gains: Buffer | None  # float32 [rows, streams]; a final mixer has none
    blend: Buffer | None = None  # float32 [rows, streams * streams]
    shares: Buffer | None = None  # float32 [rows, streams]: those that are carried to the next block


def spread(net: Blocks, x: Buffer, shape: HyperconnectionShape | MhcShape) -> Buffer:
    """Returns a residual whose streams are all `x`."""
    return net.apply(ops.layers.hyperconnections.spread_rows, "streams", shape.streams * x.shape[1], x=x)


def norm_streams(net: Blocks, x: Buffer, weight: str, shape: HyperconnectionShape, eps: float) -> Buffer:
    op = ops.layers.hyperconnections.norm_streams
    return net.apply(op, "norm", x.shape[1], x=x, weight=net.weight(weight), streams=shape.streams, eps=eps)


def mix(net: Blocks, residual: Buffer, shape: HyperconnectionShape, eps: float) -> Mixed:
    """Reads the weights `norm`, `up` and `down`, whose rows past the rank, if any, make the gains."""
    own, columns, streams = ops.layers.hyperconnections, residual.shape[1], shape.streams
    down, up = map(net.weight, ("down", "up"))
    assert up.shape == (columns, shape.rank), f"{up.name} does not suit {shape}"
    assert down.shape[0] - shape.rank in (0, streams), f"{down.name} does not suit {shape}"
    gains = net.scratch("gains", streams, "float32") if down.shape[0] > shape.rank else None
    weights = {"weight": net.weight("norm"), "down": down, "up": up}
    x = net.apply(own.norm_and_mix_streams, "mix", columns // streams, x=residual, **weights, next_gains=gains, eps=eps)
    return Mixed(x, gains)


def collapse_weights(tables: Tables, stem: str, norm: str, shape: MhcShape) -> WeightTable:
    logits = shape.streams * (2 + shape.streams)
    return {
        "weight": stacked(Part(f"{stem}_fn", (logits, shape.streams * tables.hidden))),
        "base": vector(f"{stem}_base", logits, random_mean=0.0),
        "scale": vector(f"{stem}_scale", 3, random_mean=0.2),
        "norm": tables.norm(norm, tables.hidden),
    }


def collapse(net: Blocks, residual: Buffer, shape: MhcShape, eps: float, shares: Buffer | None = None) -> Mixed:
    gains, blend = net.scratch("gains", shape.streams, "float32"), net.scratch("blend", shape.streams**2, "float32")
    next_shares = net.scratch("shares", shape.streams, "float32") if shape.carried else None
    x = net.apply(
        ops.layers.hyperconnections.collapse_streams,
        "collapsed",
        residual.shape[1] // shape.streams,
        x=residual,
        **{name: net.weight(name) for name in ("weight", "base", "scale", "norm")},
        next_gains=gains,
        next_blend=blend,
        shares=shares,
        next_shares=next_shares,
        iterations=shape.iterations,
        sinkhorn_eps=shape.eps,
        eps=eps,
    )
    return Mixed(x, gains, blend, next_shares)


def average(
    net: Blocks, residual: Buffer, shape: HyperconnectionShape | MhcShape, shares: Buffer | None = None
) -> Buffer:
    hidden = residual.shape[1] // shape.streams
    return net.apply(ops.layers.hyperconnections.average_streams, "mean", hidden, x=residual, shares=shares)


def inject(net: Blocks, residual: Buffer, y: Buffer, mixed: Mixed) -> Buffer:
    """Adds `y`, the output of the block that read `mixed`."""
    assert mixed.gains is not None, "a final mixer has no gains to inject with"
    out = net.scratch("streams", residual.shape[1])
    factors = {"gains": mixed.gains, "blend": mixed.blend}
    net.graph.emit(
        ops.layers.hyperconnections.inject, x=residual, update=y, **factors, count=net.rows.count, injected=out
    )
    return out


def feed_back(net: Blocks, residual: Buffer, embedding: Buffer, shape: HyperconnectionShape, weight: str) -> Buffer:
    """Returns a residual in which each stream is the matmul of `weight` with that stream, plus the embedding."""
    rows, capacity = net.rows, net.rows.capacity * shape.streams
    count = net.graph.scratch("stream_count", (1,), "int32")
    # A matmul asks only how many rows there are, so the streams need no entries in the table.
    table = replace(rows.table, shape=(capacity, rows.table.shape[1]))
    by_stream = replace(net, rows=replace(rows, table=table, count=count))
    split = by_stream.scratch("split", embedding.shape[1])
    net.graph.emit(ops.layers.hyperconnections.split_streams, x=residual, count=rows.count, out=split, out_count=count)
    projected = by_stream.linear(split, weight)
    return net.apply(
        ops.layers.hyperconnections.spread_rows, "streams", residual.shape[1], x=embedding, split=projected
    )


def join(net: Blocks, a: Buffer, b: Buffer, blank: int | None = None) -> Buffer:
    """Puts two rows side by side. At the position `blank`, zeros stand for the first."""
    rows = None if blank is None else net.rows.table
    return net.apply(
        ops.layers.hyperconnections.join_rows, "joined", a.shape[1] + b.shape[1], x=a, y=b, rows=rows, blank=blank
    )
