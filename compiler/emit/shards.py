"""Streams weights from checkpoints into safetensors shards, whose bytes depend only on the weights and their form."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch

from recipec.compiler.hashing import digest_of, file_matches, in_parallel
from recipec.compiler.models.model import Model
from recipec.compiler.progress import Reporter
from recipec.compiler.weights.checkpoint.tensors import CheckpointTensors
from recipec.compiler.weights.formats import contents, quantizer
from recipec.compiler.weights.formats.segments import Segment, choose_segments
from recipec.compiler.weights.formats.shares import rank_segments
from recipec.compiler.weights.formats.sources import Piece
from recipec.schema.buffers import ITEM_BYTES, DType, aligned
from recipec.schema.codec import record_of_file
from recipec.schema.layouts import Operand
from recipec.schema.manifest import FileRecord, Manifest, Shard
from recipec.schema.shards import STORED_DTYPES, StoredTensor

SHARD_BYTES = 2**30

_LAYOUT_VERSION = 1  # raise it when equal inputs come to give other bytes, or old shards would be kept


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    segment: Segment
    operand: Operand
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
    """`stored` is None for random weights, which are not written. No shard mixes models or ranks, or cuts a segment."""
    if stored is None:
        computed = {name: weight for name, weight in model.weights.items() if weight.values is not None}
        stored = CheckpointTensors(choose_segments(computed, None, None), {})
    shares = [
        [segment for own in share.values() for segment in own] for share in rank_segments(stored.segments, model.ranks)
    ]

    def shards(rank: int | None) -> list[PlannedShard]:
        held = (segment for segment in shares[rank or 0] if segment.rank == rank)
        return _filled(model.role, rank, (_planned(segment, model.role, stored, dtype) for segment in held))

    # The ranks' shards of one number come from the same tensors, so they are written while those are in the page cache.
    abreast = zip(*map(shards, range(model.ranks)), strict=True)
    return [*shards(None), *chain.from_iterable(abreast)]


def _filled(role: str, rank: int | None, segments: Iterable[list[PlannedTensor]]) -> list[PlannedShard]:
    groups: list[list[PlannedTensor]] = []
    room = 0
    for tensors in segments:
        if (size := sum(tensor.size for tensor in tensors)) > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1] += tensors
        room -= size
    plans, stem = [], role if rank is None else f"{role}-rank{rank}"
    for number, group in enumerate(groups, 1):
        group.sort(key=lambda tensor: -ITEM_BYTES[tensor.dtype])  # the format allows no gaps, so this aligns them
        key = digest_of([_LAYOUT_VERSION, [tensor.key for tensor in group]])
        shard = Shard(f"weights/{stem}-{number:05}.safetensors", key, tuple(tensor.name for tensor in group), rank)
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


def _planned(segment: Segment, role: str, stored: CheckpointTensors, bundle_dtype: DType) -> list[PlannedTensor]:
    tensors, inputs = [], _inputs(segment, stored.file_digests)
    for operand, array in segment.arrays(bundle_dtype).items():
        name = f"{role}.{array.name}"
        key = digest_of([name, array.dtype, array.shape, *inputs])
        tensors.append(PlannedTensor(name, array.dtype, array.shape, segment, operand, key))
    return tensors


def _inputs(segment: Segment, file_digests: dict[Path, str]) -> list[Any]:
    """Lists all that a segment's bytes depend on, but for its arrays' dtypes and shapes."""

    def described(value: Any) -> Any:
        # A file's digest covers its header, and so the names, dtypes and shapes that tell a tensor's format.
        if isinstance(value, StoredTensor):
            return [file_digests[value.path], value.start, value.size]
        if is_dataclass(value):
            return [described(getattr(value, field.name)) for field in fields(value)]
        return [*map(described, value)] if isinstance(value, tuple) else value

    def place(piece: Piece) -> list[Any]:
        source, rows = piece.source, piece.rows
        places: list[Any] = described(source.merge or source.tensors)
        return places[0] if len(places) == 1 and len(rows) == source.rows else [places, rows.start, rows.stop]

    inputs = [[place(piece) for piece in segment.pieces], None if segment.pieces else segment.weight.values]
    if segment.rows:
        inputs.append([[run.start, run.stop] for run in (*segment.rows, segment.columns or range(0))])
    if segment.layout != "plain":
        quantized_here = segment.pieces[0].source.layout == "plain"
        encoding = segment.pieces[0].source.encoding  # config.json says which GPTQ's is
        return [digest_of(inputs), segment.held_as, quantizer.VERSION if quantized_here else encoding]
    return [*inputs, segment.weight.plus] if segment.weight.plus else inputs


def _reuse(old_path: Path, path: Path, record: FileRecord) -> bool:
    with suppress(OSError):
        try:
            os.link(old_path, path)
        except OSError:
            shutil.copyfile(old_path, path)
        # The new name is checked, since another compile may swap the old bundle at any moment.
        if file_matches(path, record):
            return True
    path.unlink(missing_ok=True)  # writing through the link would alter the old bundle
    return False


def _write(plan: PlannedShard, path: Path, on_bytes: Callable[[int], None]) -> FileRecord:
    """A segment's arrays are made together, so a shard is written out of order, and read back to be hashed."""
    header = _header(plan.tensors)
    starts = accumulate((tensor.size for tensor in plan.tensors), initial=len(header))
    cursors = {
        (tensor.segment.name, tensor.operand): start for tensor, start in zip(plan.tensors, starts, strict=False)
    }
    with path.open("xb") as file:
        file.write(header)
        for tensor in (tensor for tensor in plan.tensors if tensor.operand == "weight"):
            for operand, values in contents.slices(tensor.segment, tensor.dtype):
                data, place = _bytes_of(values), (tensor.segment.name, operand)
                file.seek(cursors[place])
                cursors[place] += file.write(data)
                on_bytes(len(data))
    return record_of_file(path)


def _header(tensors: Sequence[PlannedTensor]) -> bytes:
    entries, offset = {}, 0
    for tensor in tensors:
        span = [offset, offset + tensor.size]
        entries[tensor.name] = {"dtype": STORED_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    length = aligned(8 + len(text)) - 8
    return length.to_bytes(8, "little") + text.ljust(length)


def _bytes_of(values: torch.Tensor) -> memoryview:
    flat = values.contiguous().as_strided([values.numel()], [1])  # a slice of one item keeps its step otherwise
    return flat.view(torch.uint8).numpy().data
