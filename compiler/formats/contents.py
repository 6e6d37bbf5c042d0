"""The contents of a band's arrays, in slices of bounded size."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from recipec.compiler.formats import quantizer
from recipec.compiler.formats.bands import Band, Operand
from recipec.compiler.formats.reader import Packed, Reader
from recipec.schema.buffers import DType

SLICE_BYTES = 2**24  # read at a time by each thread
_COMPUTED_SHARE = 16  # rows that are packed or unpacked come in smaller slices, whose float32 copies stay in cache


def slices(band: Band, dtype: DType) -> Iterator[tuple[Operand, Tensor]]:
    """`dtype` is that of a plain band. The slices of one array come in order."""
    if band.layout == "plain":
        yield from (("weight", values.to(getattr(torch, dtype))) for values in _plain(band, dtype))
        return
    done = 0
    for reader, rows in _stretches(band):
        for weight, scales, factors in _packed(band, reader, rows):
            yield "weight", weight
            if scales is not None and band.scale_rows:
                yield "scales", scales[-done % band.scale_rows :: band.scale_rows]
            if factors is not None and band.factor_rows:
                yield "factors", factors[-done % band.factor_rows :: band.factor_rows]
            done += len(weight)


def _plain(band: Band, dtype: DType) -> Iterator[Tensor]:
    if not band.pieces:
        yield torch.tensor(band.weight.values, dtype=getattr(torch, dtype))
    for reader, rows in _stretches(band):
        if band.weight.binding:
            _check_values(reader, rows, band.weight.values or ())
        for cut in _cuts(reader, rows, computed=reader.source.layout != "plain"):
            yield reader.values(cut).float() + band.weight.plus if band.weight.plus else reader.values(cut)


def _check_values(reader: Reader, rows: range, implied: Sequence[float]) -> None:
    for index, (found, wanted) in enumerate(zip(reader.values(rows).flatten().tolist(), implied, strict=True)):
        if found != wanted:
            raise reader.error(f"holds {found} at index {index}, but its config implies {wanted}")


def _packed(band: Band, reader: Reader, rows: range) -> Iterator[Packed]:
    if reader.source.layout != "plain":
        yield from map(reader.packed, _cuts(reader, rows, computed=False))
        return
    cuts = _cuts(reader, rows, computed=True)
    if band.layout == "nvfp4":
        factor = quantizer.nvfp4_factor(max(_largest(reader, reader.values(cut).float()) for cut in cuts))
        yield from (quantizer.nvfp4(reader.values(cut).float(), factor) for cut in cuts)
        return
    for cut in cuts:
        _largest(reader, values := reader.values(cut).float())
        yield quantizer.mxfp8(values)


def _largest(reader: Reader, values: Tensor) -> float:
    if not math.isfinite(largest := float(values.abs().max())):
        raise reader.error("holds a value that is infinite or not a number, so it cannot be quantized")
    return largest


def _stretches(band: Band) -> Iterator[tuple[Reader, range]]:
    for source, pieces in groupby(band.pieces, lambda piece: piece.source):
        reader = Reader(source)
        yield from ((reader, piece.rows) for piece in pieces)


def _cuts(reader: Reader, rows: range, computed: bool) -> list[range]:
    row_bytes = reader.source.data.size // reader.source.rows
    step = max(1, SLICE_BYTES // (_COMPUTED_SHARE if computed else 1) // row_bytes)
    return [rows[start : start + step] for start in range(0, len(rows), step)]
