"""The contents of a segment's arrays, in slices of bounded size."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from recipec.compiler.ir.weight_table import QUANTIZED_AS
from recipec.compiler.weights.formats import packing, quantizer
from recipec.compiler.weights.formats.int4 import Int4Reader
from recipec.compiler.weights.formats.reader import QuantizedRows, Reader, all_finite
from recipec.compiler.weights.formats.registry import FORMATS, reader_of
from recipec.compiler.weights.formats.segments import Segment
from recipec.compiler.weights.formats.sources import Piece
from recipec.ops.matmul.layouts import interleaved
from recipec.schema.buffers import DType
from recipec.schema.errors import CheckpointError
from recipec.schema.layouts import LAYOUTS, Operand, tile_height

SLICE_BYTES = 2**24  # read at a time by each thread
_COMPUTED_SHARE = 16  # rows that are quantized or dequantized come in smaller slices, which stay in cache


def slices(segment: Segment, dtype: DType) -> Iterator[tuple[Operand, Tensor]]:
    """`dtype` is that of a plain segment. The slices of one array come in order."""
    if segment.layout == "plain":
        yield from (("weight", values) for values in _plain(segment, dtype))
        return
    if LAYOUTS[segment.layout].integer:
        yield from _integers(segment)
        return
    done = 0
    for reader, piece, rows in _stretches(segment):
        for weight, scales, factors in _quantized(segment, reader, piece, rows):
            yield "weight", interleaved(weight) if LAYOUTS[segment.held_as].interleaved else weight
            if scales is not None and segment.scale_rows:
                padding = segment.arrays(dtype)["scales"].shape[1] - scales.shape[1]
                yield "scales", pad(scales[-done % segment.scale_rows :: segment.scale_rows], (0, padding))
            if factors is not None and segment.factor_rows:
                yield "factors", factors[-done % segment.factor_rows :: segment.factor_rows]
            done += len(weight)


def _plain(segment: Segment, dtype: DType) -> Iterator[Tensor]:
    if not segment.pieces:
        yield torch.tensor(segment.weight.values, dtype=getattr(torch, dtype))
    for reader, _, rows in _stretches(segment):
        if segment.weight.binding:
            _check_values(reader, rows, segment.weight.values or ())
        for cut in _cuts(reader, rows, computed=reader.source.layout != "plain" or bool(reader.source.merge)):
            values = _own_columns(segment, reader.values(cut))
            result = (values.float() + segment.weight.plus if segment.weight.plus else values).to(getattr(torch, dtype))
            if result.is_floating_point() and not all_finite(result):
                raise _unfit(reader, values, dtype)
            if segment.weight.positive and (least := float(result.min())) <= 0:
                raise reader.error(f"must be positive, and holds {least:g}; calibrate the checkpoint again")
            yield result
    if segment.weight.zeros:
        yield torch.zeros(segment.weight.zeros, *segment.shape[1:], dtype=getattr(torch, dtype))


def _check_values(reader: Reader, rows: range, implied: Sequence[float]) -> None:
    for index, (found, wanted) in enumerate(zip(reader.values(rows).flatten().tolist(), implied, strict=True)):
        if found != wanted:
            raise reader.error(f"holds {found} at index {index}, but its config implies {wanted}")


def _quantized(segment: Segment, reader: Reader, piece: Piece, rows: range) -> Iterator[QuantizedRows]:
    layout, maker = LAYOUTS[segment.layout], FORMATS[segment.layout].quantizer
    if reader.source.layout != "plain":
        for weight, scales, factors in map(reader.quantized, _cuts(reader, rows, computed=False)):
            own_scales = None if scales is None else _own_columns(segment, scales, layout.scale_columns)
            yield QuantizedRows(_own_columns(segment, weight, layout.item_columns), own_scales, factors)
        return
    assert maker

    def largest(values: Tensor) -> float:
        if not (found := float(values.abs().max())) <= maker.largest:
            raise _unfit(reader, values, layout.title)
        return found

    def largest_of_piece() -> float:
        """It takes in other ranks' rows and columns too, so that a rank's values are those of the unsplit model."""
        return max(largest(reader.values(cut).float()) for cut in _cuts(reader, piece.rows, computed=True))

    def own_values(cut: range) -> Tensor:
        values = _own_columns(segment, reader.values(cut)).float().contiguous()
        largest(values)
        return values

    yield from maker.quantize(map(own_values, _cuts(reader, rows, computed=True)), largest_of_piece)


def _integers(segment: Segment) -> Iterator[tuple[Operand, Tensor]]:
    orders: dict[int, NDArray[np.int32]] = {}  # by expert
    for codes, words in packing.tiled(_packed(segment, orders), tile_height(segment.shape[0])):
        yield "weight", torch.from_numpy(codes.view(np.uint8))
        yield "scales", torch.from_numpy(words)
    yield from (("order", torch.from_numpy(order)) for order in orders.values())


def _packed(segment: Segment, orders: dict[int, NDArray[np.int32]]) -> Iterator[packing.Packed]:
    """The quantizer takes other ranks' columns too, so that a rank's values are those of the unsplit model."""
    layout, width = LAYOUTS[segment.layout], 2 * segment.arrays("float32")["weight"].shape[1]
    group, done = LAYOUTS[QUANTIZED_AS["int4"]].scale_columns, 0
    for reader, _, rows in _stretches(segment):
        stored, inputs = reader if isinstance(reader, Int4Reader) else None, reader.source.columns
        groups, own = stored.groups if stored else np.arange(inputs) // group, segment.columns or range(inputs)
        order = packing.column_order(groups, own, layout.scale_columns, width)
        if segment.orders and (orders.setdefault(done * segment.orders // segment.shape[0], order) != order).any():
            raise reader.error("has another activation order than the rest of its expert, which is not implemented")
        columns = own.start + order.clip(min=0)
        for cut in _cuts(reader, rows, computed=True):
            if stored:
                yield packing.packed(stored.integers(cut), columns, groups, layout)
            elif (values := reader.values(cut).float()).abs().max() <= quantizer.INT4_LARGEST:
                yield packing.packed(quantizer.int4(values, group), columns, groups, layout)
            else:
                raise _unfit(reader, values, layout.title)
        done += len(rows)


def _own_columns(segment: Segment, entries: Tensor, each: int = 1) -> Tensor:
    """An entry stands for `each` columns."""
    return entries[:, segment.columns.start // each : -(-segment.columns.stop // each)] if segment.columns else entries


def _unfit(reader: Reader, values: Tensor, form: str) -> CheckpointError:
    if values.isfinite().all():
        return reader.error(
            f"holds a value of magnitude {float(values.abs().max()):.4g}, which is too large for {form}"
        )
    return reader.error("holds a value that is infinite or not a number; download, copy or export it again")


def _stretches(segment: Segment) -> Iterator[tuple[Reader, Piece, range]]:
    for source, held in groupby(_held_rows(segment), lambda pair: pair[0].source):
        reader = reader_of(source)
        yield from ((reader, piece, rows) for piece, rows in held)


def _held_rows(segment: Segment) -> Iterator[tuple[Piece, range]]:
    """The segment's rows in order, as rows of its pieces' sources."""
    starts = list(accumulate((len(piece.rows) for piece in segment.pieces), initial=0))
    for run in segment.rows or [range(starts[-1])]:
        while run:
            index = bisect_right(starts, run.start) - 1
            rows = segment.pieces[index].rows[run.start - starts[index] :][: len(run)]
            yield segment.pieces[index], rows
            run = run[len(rows) :]


def _cuts(reader: Reader, rows: range, computed: bool) -> list[range]:
    row_bytes = reader.source.data.size // reader.source.rows
    step = max(1, SLICE_BYTES // (_COMPUTED_SHARE if computed else 1) // row_bytes)
    return [rows[start : start + step] for start in range(0, len(rows), step)]
