"""Chooses each weight's layout in the bundle, and so the arrays that hold it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from recipec.compiler.ir.weight_table import QUANTIZED_AS, Quantize, Weight, WeightTable
from recipec.compiler.weights.formats.reader import read_bytes
from recipec.compiler.weights.formats.registry import FORMATS
from recipec.compiler.weights.formats.sources import Piece, Pieces, Source
from recipec.compiler.weights.splits import column_split, rank_columns
from recipec.compiler.wording import listed
from recipec.schema.buffers import DType
from recipec.schema.errors import CheckpointError
from recipec.schema.layouts import INT4_BLOCK, INT4_PLANE, LAYOUTS, Layout, Operand
from recipec.schema.manifest import RANK_COUNTS

_UNPADDED_SCALES = 16  # to a row, whose few steps along K would gain little


class Array(NamedTuple):
    name: str  # without the model's role
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    """Neighbouring rows of a weight that have one layout. Most weights are one segment."""

    name: str
    weight: Weight
    layout: Layout
    shape: tuple[int, ...]  # of its values
    pieces: tuple[Piece, ...] = ()  # none: its values are computed or random
    scale_rows: int | None = None  # that share a row of scales; None: it has no scales
    factor_rows: int | None = None
    orders: int = 0  # of INT4 with activation order: one, or one to each expert
    ordered_columns: int | None = None  # that a rank needs for its parts of all groups, if columns are split
    # Of one rank's share, whose `shape` is its own while its `pieces` are the whole segment's.
    rank: int | None = None
    rows: tuple[range, ...] | None = None  # of the whole segment; None: all
    columns: range | None = None

    @property
    def held_as(self) -> Layout:
        """The layout of its arrays."""
        return self.layout if self.weight.lookup else LAYOUTS[self.layout].for_matmuls

    def arrays(self, bundle_dtype: DType) -> dict[Operand, Array]:
        if self.layout == "plain":
            return {"weight": Array(self.name, self.weight.dtype or bundle_dtype, self.shape)}
        (rows, columns), layout = self.shape, LAYOUTS[self.layout]
        across = -(-columns // layout.scale_columns)
        if layout.integer:
            blocks = -(-(self.ordered_columns or columns) // INT4_BLOCK)
            columns, across = blocks * INT4_BLOCK, blocks * layout.block_words
        elif layout.scale_dtype == "uint8" and across > _UNPADDED_SCALES and not self.weight.lookup:
            across += -across % 4
        arrays: dict[Operand, Array] = {"weight": Array(self.name, "uint8", (rows, columns // layout.item_columns))}
        if self.scale_rows:
            arrays["scales"] = Array(f"{self.name}.scales", layout.scale_dtype, (rows // self.scale_rows, across))
        if self.orders:
            arrays["order"] = Array(f"{self.name}.order", "int32", (self.orders, columns))
        if self.factor_rows:
            arrays["factors"] = Array(f"{self.name}.factors", "float32", (rows // self.factor_rows,))
        return arrays


Segments = dict[str, tuple[Segment, ...]]  # by logical name


def choose_segments(
    weights: WeightTable, pieces: Pieces | None, quantize: Quantize | None, label: str = "", ranks: int = 1
) -> Segments:
    """Whole segments that can be split between `ranks`. Without `pieces`, the weights are random."""
    has_bulk = any(weight.quant == "bulk" for weight in weights.values())
    segments = {}
    for name, weight in weights.items():
        own = pieces[name] if pieces else ()
        if weight.quant != "never" and any(_is_kept(piece.source, weight) for piece in own):
            segments[name] = _as_stored(name, weight, own, label, ranks)
        else:
            layout = _asked_layout(weight, quantize, has_bulk) or ("plain" if pieces else weight.random_layout)
            layout = _regrouped(weight, layout, ranks) if own else layout
            segments[name] = (_from_values(name, weight, own, layout if _fits(weight, layout, ranks) else "plain"),)
    _refuse_cut_scales(segments, ranks, label)
    return segments


def _is_kept(source: Source, weight: Weight) -> bool:
    """Whether it stays quantized as it is. Only matmuls read INT4."""
    return source.layout != "plain" and not (weight.lookup and LAYOUTS[source.layout].integer)


def _asked_layout(weight: Weight, quantize: Quantize | None, has_bulk: bool) -> Layout | None:
    match weight.quant:
        case "projection" if quantize and has_bulk:  # a small part of the bytes, which gains little from 4 bits
            return QUANTIZED_AS["fp8"]
        case "bulk" if quantize == "int4" and weight.lookup:
            return QUANTIZED_AS["nvfp4"]
        case "projection" | "bulk":
            return QUANTIZED_AS[quantize] if quantize else None
        case "never" | "as_stored":
            return None
    return weight.quant


def _fits(weight: Weight, layout: Layout, ranks: int) -> bool:
    own = LAYOUTS[layout]
    ragged = weight.shape[-1] % own.scale_columns and not own.integer
    return not own.quantized or not (ragged or _cuts_scales(weight, layout, ranks))


def _regrouped(weight: Weight, layout: Layout, ranks: int) -> Layout:
    """Where ranks cut a group of INT4, each of its parts gets a copy of its scale."""
    if LAYOUTS[layout].integer and ranks > 1 and (columns := rank_columns(weight, 0, ranks)):
        return LAYOUTS[layout].in_groups_of(max(INT4_PLANE, math.gcd(LAYOUTS[layout].scale_columns, len(columns))))
    return layout


def _cuts_scales(weight: Weight, layout: Layout, ranks: int) -> bool:
    """A share's columns must start with a scale's. Only a float scale may have fewer than all of its own."""
    if (columns := rank_columns(weight, 0, ranks)) is None or ranks == 1:
        return False
    block = INT4_PLANE if LAYOUTS[layout].integer else LAYOUTS[layout].scale_columns
    return len(columns) % block != 0 and not (LAYOUTS[layout].float_scales and block % len(columns) == 0)


def _refuse_cut_scales(segments: Segments, ranks: int, label: str) -> None:
    scaled = [segment for own in segments.values() for segment in own if segment.scale_rows]
    for segment in scaled:
        if _cuts_scales(segment.weight, segment.layout, ranks) and (split := column_split(segment.weight)):
            fewer = RANK_COUNTS[: RANK_COUNTS.index(ranks)]
            working = [count for count in fewer if not any(_cuts_scales(b.weight, b.layout, count) for b in scaled)]
            source = segment.pieces[0].source
            block = source.group or LAYOUTS[segment.layout].scale_columns
            raise CheckpointError(
                f"{label}: tensor {source.name} is {_kind(source)}, with a scale per {block} "
                f"columns, and {split.key} is {split.count}, which gives {source.columns // ranks} columns to each of "
                f"{ranks} ranks; set parallel.tensor to {listed(working)}"
            )


def _from_values(name: str, weight: Weight, pieces: tuple[Piece, ...], layout: Layout) -> Segment:
    if layout == "plain":
        return Segment(name, weight, layout, weight.shape, pieces)
    factor_rows = math.gcd(weight.shape[0], *(len(rows) for part in weight.parts for rows in part.stretches))
    has_factor = (quantizer := FORMATS[layout].quantizer) and quantizer.has_factor
    return Segment(name, weight, layout, weight.shape, pieces, 1, factor_rows if has_factor else None)


def _as_stored(name: str, weight: Weight, pieces: Sequence[Piece], label: str, ranks: int) -> tuple[Segment, ...]:
    single = weight.quant == "bulk" or weight.experts or weight.lookup
    runs = [tuple(run) for _, run in groupby(pieces, lambda own: (_kind(own.source), single or _order(own.source)))]
    if len(runs) > 1 and single:
        first, other = runs[0][0].source, runs[1][0].source
        raise CheckpointError(
            f"{label}: tensor {other.name} is {_kind(other)}, but {first.name} is {_kind(first)}; "
            f"{'the shards of a table' if weight.lookup else 'the experts of a layer'} must have one format"
        )
    names = [name, *(f"{name}.band{index}" for index in range(1, len(runs)))]
    return tuple(_segment(own, weight, run, ranks) for own, run in zip(names, runs, strict=True))


def _order(source: Source) -> bytes | None:
    """Stacked tensors nearly always have one activation order, and are taken to until they are downloaded."""
    return read_bytes(source.g_idx) if source.ordered and source.g_idx and source.g_idx.path.exists() else None


def _kind(source: Source) -> str:
    """Sources of one kind fit in one segment."""
    layout = LAYOUTS[source.layout]
    if not layout.quantized:
        return "not quantized"
    if layout.integer:
        return f"{'' if layout.has_zeros else 'symmetric '}INT4 ({layout.scale} scales, groups of {source.group})"
    return f"block {layout.title}" if layout.float_scales and source.scales else layout.title


def _segment(name: str, weight: Weight, pieces: tuple[Piece, ...], ranks: int) -> Segment:
    first, rows = pieces[0].source, sum(len(piece.rows) for piece in pieces)
    scale_rows = factor_rows = None
    if first.scales:
        shared = LAYOUTS[first.layout].float_scales
        scale_rows = common_rows((piece.rows, _block_rows(piece.source)) for piece in pieces) if shared else 1
    if first.factors:
        shared = first.factor_rows == first.rows and all(piece.source.factors == first.factors for piece in pieces)
        factor_rows = rows if shared else common_rows((piece.rows, piece.source.factor_rows) for piece in pieces)
    layout = _regrouped(weight, first.layout, ranks)
    segment = Segment(name, weight, layout, (rows, first.columns), pieces, scale_rows, factor_rows)
    return _ordered(segment, ranks) if any(piece.source.ordered for piece in pieces) else segment


def _ordered(segment: Segment, ranks: int) -> Segment:
    """A rank's columns hold any number of each group's, which are filled up to whole planes."""
    weight, first = segment.weight, segment.pieces[0].source
    segment = replace(segment, orders=weight.experts or 1)
    if ranks == 1 or not (columns := rank_columns(weight, 0, ranks)):
        return segment
    most = min(first.columns, len(columns) + (INT4_PLANE - 1) * -(-first.columns // first.group))
    return replace(segment, layout=LAYOUTS[segment.layout].in_groups_of(INT4_PLANE), ordered_columns=most)


def _block_rows(source: Source) -> int:
    """The blocks of a fused tensor start anew with each matrix."""
    return math.gcd(source.scale_rows, source.rows // source.matrices) if source.matrices > 1 else source.scale_rows


def common_rows(runs: Iterable[tuple[range, int]]) -> int:
    """The most rows that can share an entry once the runs lie end to end, given how many do where each comes from."""
    common = 0
    for run, rows in runs:
        start, stop = run.start, run.stop
        within_one = start // rows == (stop - 1) // rows
        common = math.gcd(common, stop - start) if within_one else math.gcd(common, rows, start, stop)
    return common
