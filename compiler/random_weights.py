"""The program that fills weights with noise. A packed weight gets valid codes, and scales that give its deviation."""

import functools
import math
import zlib
from collections.abc import Mapping

import torch

from recipec import ops
from recipec.compiler.graph import Graph, Matrix
from recipec.compiler.weight_table import Weight
from recipec.ops.layouts import E2M1_MAGNITUDES
from recipec.schema.buffers import Buffer

_SIGN = 0x80
_OCTAVE = 8  # E4M3 codes
_ONE = 0x38  # in E4M3
_CODES = 4 * _OCTAVE  # the magnitudes among which an MXFP8 code is drawn


def fill(graph: Graph, weights: Mapping[Matrix, Weight]) -> None:
    for matrix, weight in weights.items():
        deviation = weight.random_deviation
        if matrix.scales is None:
            _values(graph, matrix.weight, weight.random_mean, deviation)
        elif matrix.factors:
            _bytes(graph, matrix.weight, 0, 0xFF)
            _bytes(graph, matrix.scales, _ONE, _OCTAVE - 1)
            unscaled = math.hypot(*E2M1_MAGNITUDES) / math.sqrt(len(E2M1_MAGNITUDES)) * _e4m3_size(_ONE, _OCTAVE)
            _values(graph, matrix.factors, deviation / unscaled, deviation / unscaled / 10)
        else:
            first_code, exponent = _mxfp8_range(deviation)
            _bytes(graph, matrix.weight, first_code, _SIGN | _CODES - 1)
            _bytes(graph, matrix.scales, 127 + exponent, 1)


def _values(graph: Graph, out: Buffer, mean: float, deviation: float) -> None:
    graph.emit(ops.fill.fill, out=out, seed=_seed(out), mean=mean, deviation=deviation)


def _bytes(graph: Graph, out: Buffer, base: int, mask: int) -> None:
    graph.emit(ops.fill.fill_bytes, out=out, seed=_seed(out), mask=mask, base=base)


def _seed(buffer: Buffer) -> int:
    return zlib.crc32(buffer.name.encode()) >> 1  # an int32


def _mxfp8_range(deviation: float) -> tuple[int, int]:
    """The least code, and the lesser of two exponents. Scales are powers of two, so the codes do the fine tuning."""
    logarithms = {
        code: math.log2(deviation / _e4m3_size(code, _CODES) / math.sqrt((1 + 2**2) / 2))
        for code in range(_ONE, _ONE + _OCTAVE)
    }
    code = min(logarithms, key=lambda code: abs(logarithms[code] - round(logarithms[code])))
    return code, round(logarithms[code])


@functools.cache
def _e4m3_size(first: int, count: int) -> float:
    """The root mean square of these codes."""
    values = torch.arange(first, first + count, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    return math.hypot(*values.tolist()) / math.sqrt(count)
