"""The values of a matrix in one of the layouts of `schema.layouts`."""

from functools import cache

import torch
from torch import Tensor

from recipec.schema.layouts import (
    E2M1_MAGNITUDES,
    INT4_MIDDLE,
    INT4_PLANE,
    INTERLEAVED_BITS,
    LAYOUTS,
    MatrixLayout,
    tile_height,
)

_E2M1 = torch.tensor([*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)])
# By byte: its low and its high value, as one item that is looked up at once.
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], dim=1).view(torch.int64).flatten()
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_POWERS = torch.ldexp(torch.ones(256, dtype=torch.float64), torch.arange(256) - 127).float()
_BY_BYTE = {"e2m1": _E2M1_PAIRS, "e4m3": _E4M3, "e8m0": _POWERS}


def dequantized(layout: str, weight: Tensor, scales: Tensor | None, factors: Tensor | None, rows: Tensor) -> Tensor:
    """Gives these rows of a matrix, in float32."""
    if (own := LAYOUTS[layout]).integer:
        assert scales is not None
        return _from_integers(own, weight, scales, rows)
    codes = weight[rows]
    if not own.code:
        return codes.float()
    values = _looked_up(own.code, _bits_moved(codes, back=True) if own.interleaved else codes).view(torch.float32)
    if scales is not None:
        scale, run = scales[rows // (len(weight) // len(scales))], own.scale_columns
        if own.scale in _BY_BYTE:
            scale = _looked_up(own.scale, scale)
        whole = values.shape[1] // run
        torch.unflatten(values[:, : whole * run], 1, (whole, run)).mul_(scale[:, :whole, None])
        if values.shape[1] % run:
            values[:, whole * run :].mul_(scale[:, whole:])
    if factors is not None:
        values *= factors[rows // (len(weight) // len(factors)), None]
    return values


def interleaved(codes: Tensor) -> Tensor:
    """Takes rows of E2M1 codes in a checkpoint's order."""
    return _bits_moved(codes, back=False)


def _bits_moved(codes: Tensor, back: bool) -> Tensor:
    words, (low, high) = codes.contiguous().view(torch.int32).flatten(), _moved_halves(back)
    moved: Tensor = low.index_select(0, words & 0xFFFF).bitwise_or_(high.index_select(0, words >> 16 & 0xFFFF))
    return moved.view(torch.uint8).view(codes.shape)


@cache
def _moved_halves(back: bool) -> Tensor:
    """int32 [half of a word, its value]"""
    places = torch.tensor(INTERLEAVED_BITS).flatten()
    bits = torch.arange(1 << 16)[:, None] >> torch.arange(16) & 1
    return (bits << (places.argsort() if back else places).view(2, 1, 16)).sum(2).int()


def _from_integers(layout: MatrixLayout, weight: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    height, shape = tile_height(len(weight)), (len(rows), -1, layout.block_groups, layout.scale_columns)
    items = weight.view(torch.int16).view(len(weight) // height, -1, height, INT4_PLANE)[
        rows // height, :, rows % height
    ]
    values = torch.stack([items >> shift & 15 for shift in (0, 4, 8, 12)], dim=2).float().view(shape)
    words = scales.view(len(weight) // height, -1, height)[rows // height, :, rows % height]
    fields = words.contiguous().view(torch.uint8).view(len(rows), -1, 4 * layout.block_words)
    values -= fields[..., : layout.block_groups, None] & 15 if layout.has_zeros else INT4_MIDDLE
    return values.mul_(
        fields[..., layout.first_scale_byte :].view(getattr(torch, str(layout.scale)))[..., None]
    ).flatten(1)


def _looked_up(number_type: str, codes: Tensor) -> Tensor:
    return _BY_BYTE[number_type].index_select(0, codes.flatten().int()).view(codes.shape)
