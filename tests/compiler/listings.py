"""Checkpoints as listings of names, dtypes and shapes, with no bytes behind them."""

import math
from pathlib import Path

from recipec.schema.buffers import ITEM_BYTES
from recipec.schema.shards import StoredTensor

BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "U16": 2, "F32": 4, "U32": 4, "I64": 8}


def stored(dtype, *shape):
    return StoredTensor(Path("unread"), dtype, shape, 0, math.prod(shape) * BYTES[dtype])


def tensors_read(bands, listing, prefix=""):
    """By identity, since a listing's tensors have no place that tells them apart."""
    own = [band for name, parts in bands.items() if name.startswith(prefix) for band in parts]
    read = {id(tensor) for band in own for piece in band.pieces for tensor in piece.source.tensors}
    return {name: tensor for name, tensor in listing.items() if id(tensor) in read}


def gibibytes(bands):
    arrays = [array for parts in bands.values() for band in parts for array in band.arrays("bfloat16").values()]
    return sum(math.prod(array.shape) * ITEM_BYTES[array.dtype] for array in arrays) / 2**30
