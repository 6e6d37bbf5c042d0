"""Where each tensor lies in a safetensors file. The library hides offsets, and streaming a slice needs them."""

import json
from dataclasses import dataclass
from pathlib import Path

from recipec.schema.buffers import DType

STORED_DTYPES: dict[DType, str] = {"float32": "F32", "bfloat16": "BF16", "int32": "I32", "int64": "I64", "uint8": "U8"}

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    size: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Raises ValueError, with a reason that reads after the file's name, if the file is not whole."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(_MAX_HEADER_BYTES, file_size - 8):
            raise ValueError("is not a safetensors file")
        text = file.read(length)
    tensors = {}
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                shape = tuple(map(int, entry["shape"]))
                tensors[name] = StoredTensor(path, str(entry["dtype"]), shape, 8 + length + begin, end - begin)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("has a damaged safetensors header") from None
    for name, tensor in tensors.items():
        if tensor.start < 8 + length or not 0 <= tensor.size <= file_size - tensor.start:
            raise ValueError(f"is cut short: tensor {name} lies outside it")
    return tensors
