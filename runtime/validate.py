"""Finds every fault of a bundle. Needs neither torch nor a GPU."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import get_args

from recipec.runtime.bundle import Bundle, damage
from recipec.runtime.load_checks import manifest_faults, program_faults, shard_faults
from recipec.schema import records
from recipec.schema.arena_check import arena_faults, overlap_faults
from recipec.schema.buffers import Arena, Buffer, DType, Kind, pages_for
from recipec.schema.codec import read_manifest
from recipec.schema.errors import BundleError
from recipec.schema.manifest import MANIFEST_FILE, Entry, Manifest, Shard
from recipec.schema.program import Phase, Program
from recipec.schema.targets import SHARED_KIB

_HOMES: dict[Kind, tuple[Arena, ...]] = {
    "weight": ("weights", "host"),
    "state": ("pages", "slots", "carried"),
    "input": ("frames",),
    "output": ("frames",),
    "scratch": (),
}
_PHASES = get_args(Phase)
_MAX_THREADS = 1024  # in one CUDA block


def validate_bundle(path: Path) -> list[str]:
    """One line for each fault, each naming its file. Empty if the bundle is sound."""
    return [fault for faults in faults_by_file(path).values() for fault in faults]


def faults_by_file(path: Path) -> dict[str, list[str]]:
    """Has every file of the bundle, unless the manifest cannot be read."""
    try:
        bundle = Bundle(path, read_manifest(path))
    except BundleError as error:
        return {MANIFEST_FILE: [str(error)]}
    manifest = bundle.manifest
    with ThreadPoolExecutor() as pool:  # hashing releases the interpreter's lock
        hashed = dict(zip(manifest.files, pool.map(partial(_file_fault, bundle), manifest.files), strict=True))
    faults = {MANIFEST_FILE: _in_file(bundle, MANIFEST_FILE, partial(_all_manifest_faults, manifest))}
    for relative, fault in hashed.items():
        faults.setdefault(relative, []).extend(filter(None, [fault]))
    # The contents of a file that is already known to be wrong would only repeat that fault in other words.
    whole = {relative for relative, fault in hashed.items() if fault is None}
    for entry in manifest.catalog:
        if entry.file in whole:
            faults[entry.file] += _in_file(bundle, entry.file, partial(_all_program_faults, bundle, entry))
    for shard in manifest.shards:
        if shard.file in whole:
            faults[shard.file] += _in_file(bundle, shard.file, partial(_all_shard_faults, bundle, shard))
    return {relative: list(dict.fromkeys(own)) for relative, own in faults.items()}


def _in_file(bundle: Bundle, relative: str, check: Callable[[], Iterable[str]]) -> list[str]:
    try:
        return [str(damage(bundle.folder / relative, fault)) for fault in check()]
    except BundleError as error:
        return [str(error)]


def _file_fault(bundle: Bundle, relative: str) -> str | None:
    try:
        bundle.check_hash(relative)
    except BundleError as error:
        return str(error)
    return None


def _all_manifest_faults(manifest: Manifest) -> Iterator[str]:
    yield from manifest_faults(manifest)
    if not manifest.targets:
        yield "it names no target"
    for buffer in manifest.buffers:
        if buffer.arena not in _HOMES[buffer.kind]:
            yield f"{buffer.kind} buffer {buffer.name} cannot lie in the manifest's part of the {buffer.arena} arena"
    yield from overlap_faults(manifest.buffers)
    yield from _host_buffer_faults(manifest)
    yield from _catalog_faults(manifest)
    yield from _kernel_faults(manifest)


def _host_buffer_faults(manifest: Manifest) -> Iterator[str]:
    """The engine reads and writes these by name."""
    serving = manifest.serving
    lanes = max((entry.lanes for entry in manifest.catalog), default=1)
    cells = max((entry.cells for entry in manifest.catalog), default=1)
    scored = (max((entry.scored_rows for entry in manifest.catalog), default=1), 1 + records.MAX_LOGPROBS)
    needed: list[tuple[str, Arena, DType, tuple[int, ...]]] = [
        (records.REQUEST, "slots", "int32", (records.Request.SIZE.value,)),
        (records.SETTINGS, "slots", "float32", (records.Setting.SIZE.value,)),
        (records.TEXT, "slots", "int32", (serving.context,)),
        (records.PAGE_TABLE, "slots", "int32", (pages_for(serving.context),)),
        (records.LOGIT_BIAS, "slots", "float32", (serving.vocabulary,)),
        (records.ORDERS, "frames", "int32", (lanes, records.Order.SIZE.value)),
        (records.COMPLETIONS, "frames", "int32", (lanes, records.Completion.SIZE.value)),
        (records.MASKS, "frames", "int32", (cells, -(-serving.vocabulary // 32))),
        (records.LOGPROB_TOKENS, "frames", "int32", scored),
        (records.LOGPROB_VALUES, "frames", "float32", scored),
    ]
    buffers = {buffer.name: buffer for buffer in manifest.buffers}
    for name, arena, dtype, shape in needed:
        found = buffers.get(name)
        if found is None or (found.arena, found.dtype) != (arena, dtype) or not _holds(found, shape):
            yield f"the engine needs a buffer {name} in the {arena} arena that holds {dtype} {list(shape)}"


def _holds(buffer: Buffer, shape: tuple[int, ...]) -> bool:
    return buffer.shape[1:] == shape[1:] and buffer.shape[:1] >= shape[:1]


def _catalog_faults(manifest: Manifest) -> Iterator[str]:
    catalog, serving = manifest.catalog, manifest.serving
    kinds = {entry.kind for entry in catalog}
    yield from (f"the catalog has no {kind} graph" for kind in ("init", "snapshot", "restore") if kind not in kinds)
    unstored = _unstored_weights(manifest)
    if unstored and "fill" not in kinds and manifest.has_weights:
        yield f"weight {min(unstored)} is in no shard, and the catalog has no fill graph"
    if "fill" in kinds and not unstored and manifest.has_weights:
        yield "the catalog has a fill graph, but every weight is in a shard"
    modes = {entry.speculation for entry in catalog if entry.speculation is not None}
    modes |= {kind == "speculative" for kind in kinds & {"decode", "speculative"}}
    if not modes:
        yield "the catalog has no decode or speculative graph"
    for speculation in sorted(modes):
        usable = [entry for entry in catalog if entry.speculation in (None, speculation)]
        for kind in ("prefill", "scored_prefill", "resume"):
            if not any(entry.kind == kind for entry in usable):
                yield f"the catalog has no {kind} graph for {'speculative' if speculation else 'ordinary'} decoding"
        names = {entry.name for entry in usable}
        for power in range((serving.concurrency - 1).bit_length() + 1):
            needed = Entry("speculative" if speculation else "decode", batch=2**power).name
            if needed not in names:
                yield f"the catalog lacks {needed}, which concurrency {serving.concurrency} needs"
    widths = {entry.width for entry in catalog if entry.kind == "speculative"} | {1}
    if max(widths) > records.MAX_WIDTH:
        yield f"the catalog has width {max(widths)}, and a completion holds {records.MAX_WIDTH} tokens"
    for entry in catalog:
        packs = entry.batch < entry.rows <= entry.cells and 0 < entry.draws <= entry.drafts
        if (entry.rows or entry.draws) and not packs:
            yield f"{entry.name} cannot draw {entry.draws} drafts and verify {entry.rows} rows"
    if serving.fixed_width is not None and serving.fixed_width not in widths:
        yield f"fixed_width is {serving.fixed_width}, and the compiled widths are {sorted(widths)}"


def _kernel_faults(manifest: Manifest) -> Iterator[str]:
    for target, cuda in manifest.cuda.items():
        if target not in SHARED_KIB:
            continue  # reported with the targets
        limit = SHARED_KIB[target] * 1024
        for name, kernel in cuda.kernels.items():
            if kernel.shared_bytes > limit:
                yield f"kernel {name} needs {kernel.shared_bytes} bytes of shared memory, and {target} has {limit}"
            if kernel.threads > _MAX_THREADS:
                yield f"kernel {name} has {kernel.threads} threads, and {target} allows {_MAX_THREADS}"


def _all_program_faults(bundle: Bundle, entry: Entry) -> Iterator[str]:
    manifest, program = bundle.manifest, bundle.decoded(entry)
    yield from program_faults(manifest, entry, program)
    yield from arena_faults(program)
    yield from _write_faults(manifest, entry, program)
    if not program.ops:
        yield "it has no ops"
    for index, (before, op) in enumerate(pairwise(program.ops), start=1):
        if _PHASES.index(op.phase) < _PHASES.index(before.phase):
            yield f"op {index} ({op.name}) is in the {op.phase} phase, but follows an op of the {before.phase} phase"
    for target, launches in program.launches.items():
        if target not in manifest.cuda:
            yield f"it has launches for {target}, which is not one of the bundle's CUDA targets"
        launched = {launch.op for launch in launches}
        for index, op in enumerate(program.ops):
            if index not in launched:
                yield f"op {index} ({op.name}) has no launch for {target}"


def _write_faults(manifest: Manifest, entry: Entry, program: Program) -> Iterator[str]:
    to_fill = _unstored_weights(manifest) if entry.kind == "fill" else set()
    read_only = {buffer.name: buffer.kind for buffer in manifest.buffers if buffer.kind in ("weight", "input")}
    written = set()
    for index, op in enumerate(program.ops):
        for name in op.writes.values():
            written.add(name)
            if name in read_only and name not in to_fill:
                yield f"op {index} ({op.name}) writes the {read_only[name]} {name}"
    unfilled = to_fill - written if manifest.has_weights else set()
    yield from (f"weight {name} is in no shard, and no op fills it" for name in sorted(unfilled))


def _all_shard_faults(bundle: Bundle, shard: Shard) -> Iterator[str]:
    header = bundle.header(shard)
    yield from shard_faults(shard, header, {buffer.name: buffer for buffer in bundle.manifest.buffers})
    for (name, tensor), (other, after) in pairwise(sorted(header.items(), key=lambda item: item[1].start)):
        if after.start < tensor.start + tensor.size:
            yield f"tensors {name} and {other} share bytes"


def _unstored_weights(manifest: Manifest) -> set[str]:
    stored = {name for shard in manifest.shards for name in shard.tensors}
    return {buffer.name for buffer in manifest.buffers if buffer.kind == "weight"} - stored
