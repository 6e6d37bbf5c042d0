"""Streams weights from checkpoints into safetensors shards, whose bytes depend only on the weights and their dtype."""

import hashlib
import json
import math
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from recipec.compiler.checkpoint import reading
from recipec.compiler.checkpoint_tensors import CheckpointTensors
from recipec.compiler.hashing import digest_of, file_matches, in_parallel
from recipec.compiler.models import Model
from recipec.compiler.progress import Reporter
from recipec.schema.buffers import ITEM_BYTES, DType, aligned
from recipec.schema.errors import CheckpointError
from recipec.schema.manifest import FileRecord, Manifest, Shard
from recipec.schema.shards import STORED_DTYPES, StoredTensor

SHARD_BYTES = 2**30
SLICE_BYTES = 2**24  # read at a time by each thread

_LAYOUT_VERSION = 1  # raise it when equal inputs come to give other bytes, or old shards would be kept
_TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I32": torch.int32}


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    sources: tuple[StoredTensor, ...]
    values: tuple[float, ...] | None
    key: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class PlannedShard:
    shard: Shard
    tensors: tuple[PlannedTensor, ...]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


def plan_shards(model: Model, stored: CheckpointTensors | None, dtype: DType) -> list[PlannedShard]:
    """`stored` is None for random weights, which are not written. No shard mixes two models."""
    groups: list[list[PlannedTensor]] = []
    room = 0
    for tensor in _planned_tensors(model, stored, dtype):
        if tensor.size > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(tensor)
        room -= tensor.size
    plans = []
    for number, group in enumerate(groups, 1):
        group.sort(key=lambda tensor: -ITEM_BYTES[tensor.dtype])  # the format allows no gaps, so this aligns them
        key = digest_of([_LAYOUT_VERSION, [tensor.key for tensor in group]])
        shard = Shard(f"weights/{model.role}-{number:05}.safetensors", key, tuple(tensor.name for tensor in group))
        plans.append(PlannedShard(shard, tuple(group)))
    return plans


def write_shards(
    plans: Sequence[PlannedShard], folder: Path, old_folder: Path, old: Manifest | None, reporter: Reporter
) -> dict[str, FileRecord]:
    """Takes a shard from the old bundle where that has the same one, undamaged."""
    old_files = {shard.key: shard.file for shard in old.shards if shard.file in old.files} if old else {}

    def write(plan: PlannedShard) -> FileRecord:
        path = folder / plan.shard.file
        path.parent.mkdir(exist_ok=True)
        if old and (file := old_files.get(plan.shard.key)) and _reuse(old_folder / file, path, old.files[file]):
            bar.advance(plan.size)
            return old.files[file]
        return _write(plan, path, bar.advance)

    with reporter.bar("Writing weights", sum(plan.size for plan in plans)) as bar:
        records = in_parallel(write, plans)
    return {plan.shard.file: record for plan, record in zip(plans, records, strict=True)}


def _planned_tensors(model: Model, stored: CheckpointTensors | None, bundle_dtype: DType) -> Iterator[PlannedTensor]:
    for logical_name, weight in model.weights.items():
        if weight.values is None and stored is None:
            continue
        name, dtype = f"{model.role}.{logical_name}", weight.dtype or bundle_dtype
        sources = tuple(stored.by_name[part.name] for part in weight.parts) if stored else ()
        places = [(stored.file_digests[source.path], source.start, source.size) for source in sources if stored]
        key = digest_of([name, dtype, weight.shape, places, weight.values])
        yield PlannedTensor(name, dtype, weight.shape, sources, weight.values, key)


def _reuse(old_path: Path, path: Path, record: FileRecord) -> bool:
    try:
        try:
            os.link(old_path, path)
        except OSError:
            shutil.copyfile(old_path, path)
        # The new name is checked, since another compile may swap the old bundle at any moment.
        if file_matches(path, record):
            return True
    except OSError:
        pass
    path.unlink(missing_ok=True)  # writing through the link would alter the old bundle
    return False


def _write(plan: PlannedShard, path: Path, on_bytes: Callable[[int], None]) -> FileRecord:
    header = _header(plan.tensors)
    digest = hashlib.sha256(header)
    with path.open("xb") as file:
        file.write(header)
        for tensor in plan.tensors:
            for piece in _slices(tensor):
                file.write(piece)
                digest.update(piece)
                on_bytes(len(piece))
    return FileRecord(len(header) + plan.size, digest.hexdigest())


def _header(tensors: Sequence[PlannedTensor]) -> bytes:
    entries, offset = {}, 0
    for tensor in tensors:
        span = [offset, offset + tensor.size]
        entries[tensor.name] = {"dtype": STORED_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    length = aligned(8 + len(text)) - 8
    return struct.pack("<Q", length) + text.ljust(length)


def _slices(tensor: PlannedTensor) -> Iterator[memoryview]:
    """Each slice is valid until the next is asked for."""
    dtype = _TORCH_DTYPES[STORED_DTYPES[tensor.dtype]]
    if tensor.values is not None:
        yield _bytes_of(torch.tensor(tensor.values, dtype=dtype))
    for source in tensor.sources:
        buffer = torch.empty(min(SLICE_BYTES, source.size), dtype=torch.uint8)
        with reading(str(source.path)), source.path.open("rb") as file:
            file.seek(source.start)
            for done in range(0, source.size, SLICE_BYTES):
                raw = buffer[: source.size - done]
                if file.readinto(_bytes_of(raw)) != len(raw):
                    raise CheckpointError(f"{source.path} changed while it was being read; compile again")
                yield _bytes_of(raw.view(_TORCH_DTYPES[source.dtype]).to(dtype))


def _bytes_of(vector: torch.Tensor) -> memoryview:
    return vector.view(torch.uint8).numpy().data
