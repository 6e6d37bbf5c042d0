"""Row-by-row ops. All of them compute in float32 and round once, when they store."""

import math

import numpy as np
import torch
from torch import Tensor

from recipec.ops.registry import In, Out, op
from recipec.schema.records import Row

FILL_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # of Chris Wellons's lowbias32 hash
_FILL_SLICE = 1 << 20  # elements


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def gated(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def fill_step(deviation: float) -> float:
    """The spacing of 2**24 evenly spread values with this standard deviation."""
    return float(np.float32(deviation * math.sqrt(12) / 2**24))


@op
def embed(table: In, rows: In, count: In, out: Out) -> None:
    live = int(count)
    out[:live] = table[rows[:live, Row.TOKEN]]


@op
def rms_norm(x: In, weight: In, count: In, out: Out, *, eps: float) -> None:
    live = int(count)
    out[:live] = normalized(x[:live].float(), weight, eps)


@op
def add(x: In, y: In, count: In, out: Out) -> None:
    live = int(count)
    out[:live] = x[:live].float() + y[:live]


@op
def swiglu(x: In, count: In, out: Out) -> None:
    """A row of `x` holds its gates, then its values."""
    live = int(count)
    out[:live] = gated(x[:live].float())


@op
def fill(out: Out, *, seed: int, mean: float, deviation: float) -> None:
    """Uniform noise from a hash of each element's index, so that every device gets the same bits."""
    flat = out.view(-1)
    for start in range(0, len(flat), _FILL_SLICE):
        bits = np.arange(start, min(start + _FILL_SLICE, len(flat)), dtype=np.uint32) ^ np.uint32(seed)
        for multiplier in FILL_MULTIPLIERS:
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier) + np.uint32(seed)
        centred = torch.from_numpy((bits >> 8).astype(np.float32)) - 2**23
        flat[start : start + _FILL_SLICE] = centred * fill_step(deviation) + mean
