"""Finds a checkpoint's tensors, and holds them against a model's weight table."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath

from recipec.compiler.checkpoint import CONFIG_FILE, Checkpoint, reading
from recipec.compiler.checkpoint.pickled import converted
from recipec.compiler.formats.bands import Bands, Quantize, choose_bands
from recipec.compiler.formats.declared import MODELOPT_FILE, refuse_unimplemented
from recipec.compiler.formats.sources import match_tensors
from recipec.compiler.hashing import in_parallel
from recipec.compiler.models import Model
from recipec.compiler.models.draft_head import refuse_packed_head
from recipec.compiler.models.standalone_tables import DRAFT_COLUMNS
from recipec.compiler.progress import Reporter
from recipec.compiler.wording import listed
from recipec.schema.errors import CheckpointError
from recipec.schema.shards import StoredTensor, read_header

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_PICKLE_FILE = "pytorch_model.bin"  # read for a stand-alone drafter, which is small and often has nothing else
_REQUESTS = 16  # to the Hub at once


@dataclass(frozen=True)
class CheckpointTensors:
    bands: Bands
    file_digests: dict[Path, str]


def read_tensors(
    checkpoint: Checkpoint, model: Model, reporter: Reporter, quantize: Quantize | None = None
) -> CheckpointTensors:
    """Reads the files that transformers would, so whatever else lies beside them is never opened."""
    if model.standalone and _is_pickled(checkpoint):
        path, digest = _unpickled(checkpoint, reporter)
        header = _header(path, str(path))
        return CheckpointTensors(plan_weights(model, header, checkpoint.files.label, quantize), {path: digest})
    homes = _homes(checkpoint)
    paths = {file: checkpoint.path(file) for file in _files(homes)}
    bands = plan_weights(model, _stored(checkpoint, homes), checkpoint.files.label, quantize)
    return CheckpointTensors(bands, checkpoint.hash_large_files(paths, reporter))


def preview_bands(checkpoint: Checkpoint, model: Model, quantize: Quantize | None) -> Bands:
    """As `read_tensors` would choose them, with no weights downloaded. A pickle is taken to match its config."""
    if model.standalone and _is_pickled(checkpoint):
        return choose_bands(model.weights, None, quantize, ranks=model.ranks)
    bands = plan_weights(model, _stored(checkpoint, _homes(checkpoint)), checkpoint.files.label, quantize)
    if DRAFT_COLUMNS in bands:  # it is made from stored values, and only its shape matters here
        bands |= choose_bands({DRAFT_COLUMNS: model.weights[DRAFT_COLUMNS]}, None, None)
    return bands


def plan_weights(model: Model, stored: dict[str, StoredTensor], label: str, quantize: Quantize | None = None) -> Bands:
    """Each weight's layout and sources, from the headers alone."""
    weights, tensors = model.matching(stored)
    bands = choose_bands(weights, match_tensors(weights, tensors, label), quantize, label, model.ranks)
    refuse_packed_head(bands, label)
    return bands


def tensor_names(checkpoint: Checkpoint, pickled: bool = False) -> list[str]:
    """From the index if there is one, so that no shard is fetched. `pickled`: it may have only a pickle."""
    if pickled and _is_pickled(checkpoint):
        path, _ = _unpickled(checkpoint, Reporter(False))
        return list(_header(path, str(path)))
    return list(_homes(checkpoint) or _stored(checkpoint, {}))


def is_remote_pickle(checkpoint: Checkpoint) -> bool:
    return _is_pickled(checkpoint) and not checkpoint.files.is_local(_PICKLE_FILE)


def _files(homes: dict[str, str]) -> list[str]:
    return sorted(set(homes.values())) or [_SINGLE_FILE]


def _stored(checkpoint: Checkpoint, homes: dict[str, str]) -> dict[str, StoredTensor]:
    files = _files(homes)
    remote = [file for file in files if not checkpoint.files.is_local(file)]
    fetched = dict(zip(remote, in_parallel(checkpoint.files.remote_header, remote, threads=_REQUESTS), strict=True))
    stored: dict[str, StoredTensor] = {}
    for file in files:
        header = fetched[file] if file in fetched else _header(checkpoint.path(file), checkpoint.label(file))
        stored |= {name: tensor for name, tensor in header.items() if homes.get(name, file) == file}
    return stored


def _is_pickled(checkpoint: Checkpoint) -> bool:
    return checkpoint.files.names & {_SINGLE_FILE, _INDEX_FILE, _PICKLE_FILE} == {_PICKLE_FILE}


def _unpickled(checkpoint: Checkpoint, reporter: Reporter) -> tuple[Path, str]:
    """The converted file, and the digest of the original."""
    ((path, digest),) = checkpoint.hash_large_files({_PICKLE_FILE: checkpoint.path(_PICKLE_FILE)}, reporter).items()
    return converted(path, digest, checkpoint.label(_PICKLE_FILE)), digest


def _header(path: Path, label: str) -> dict[str, StoredTensor]:
    try:
        with reading(label):
            return read_header(path)
    except ValueError as error:
        raise CheckpointError(f"{label} {error}; download or copy it again") from None


def _homes(checkpoint: Checkpoint) -> dict[str, str]:
    """The file of each tensor; empty if one file has all. What cannot be read is refused before any is fetched."""
    refuse_unimplemented(checkpoint.config, checkpoint.label(CONFIG_FILE))
    refuse_unimplemented(checkpoint.json(MODELOPT_FILE), checkpoint.label(MODELOPT_FILE))
    files = checkpoint.files
    if _SINGLE_FILE in files.names:
        return {}
    if _INDEX_FILE not in files.names:
        files.explain_absence()
        complaint = f"{files.label} has neither {_SINGLE_FILE} nor {_INDEX_FILE}"
        if others := sorted(name for name in files.names if name.endswith(".safetensors")):
            raise CheckpointError(f"{complaint}, so nothing says which of {listed(others, 'and', 3)} to read")
        if others := sorted(name for name in files.names if name.endswith((".bin", ".pt", ".pth", ".gguf"))):
            raise CheckpointError(
                f"{complaint}, only {listed(others, 'and', 3)}; recipec reads safetensors, "
                "which save_pretrained in transformers writes"
            )
        raise CheckpointError(f"{complaint}; add the weights, or set `weights: random` in the recipe")
    homes = checkpoint.json(_INDEX_FILE).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(_is_inside(file) for file, _ in groupby(homes.values())):
        raise CheckpointError(f"{checkpoint.label(_INDEX_FILE)}: weight_map must map tensors to files in its folder")
    return homes


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and file.isprintable() and not {"/", "//", ".."} & set(PurePosixPath(file).parts)
