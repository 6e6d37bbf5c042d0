"""Finds a checkpoint's tensors, and holds them against a model's weight table."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from recipec.compiler.checkpoint import Checkpoint, reading
from recipec.compiler.models import Model
from recipec.compiler.progress import Reporter
from recipec.compiler.wording import listed
from recipec.schema.errors import CheckpointError
from recipec.schema.shards import StoredTensor, read_header

SOURCE_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class CheckpointTensors:
    by_name: dict[str, StoredTensor]
    file_digests: dict[Path, str]


def read_tensors(checkpoint: Checkpoint, model: Model, reporter: Reporter) -> CheckpointTensors:
    """Reads the files that transformers would, so whatever else lies beside them is never opened."""
    homes = {} if _SINGLE_FILE in checkpoint.files.names else _read_index(checkpoint)
    paths = {file: checkpoint.path(file) for file in sorted(set(homes.values())) or [_SINGLE_FILE]}
    stored: dict[str, StoredTensor] = {}
    for file, path in paths.items():
        try:
            with reading(checkpoint.label(file)):
                header = read_header(path)
        except ValueError as error:
            raise CheckpointError(f"{checkpoint.label(file)} {error}; download or copy it again") from None
        stored |= {name: tensor for name, tensor in header.items() if homes.get(name, file) == file}
    tensors = model.select_tensors(stored)
    _check_against(model, tensors, checkpoint.files.label)
    return CheckpointTensors(tensors, checkpoint.hash_large_files(paths, reporter))


def _read_index(checkpoint: Checkpoint) -> dict[str, str]:
    """The file of each tensor."""
    files = checkpoint.files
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
    if not isinstance(homes, dict) or not homes or not all(map(_is_inside, homes.values())):
        raise CheckpointError(f"{checkpoint.label(_INDEX_FILE)}: weight_map must map tensors to files in its folder")
    return homes


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and file.isprintable() and not {"/", "//", ".."} & set(PurePosixPath(file).parts)


def _check_against(model: Model, tensors: dict[str, StoredTensor], label: str) -> None:
    shapes = {part.name: part.shape for weight in model.weights.values() for part in weight.parts}
    for name, tensor in tensors.items():
        if tensor.dtype not in SOURCE_ITEM_BYTES:
            raise CheckpointError(
                f"{label}: tensor {name} is {tensor.dtype}; recipec reads {listed(SOURCE_ITEM_BYTES, 'and')}, "
                "and quantized checkpoints are not implemented"
            )
    if missing := [name for name in shapes if name not in tensors]:
        hint = "its config needs"
        if missing == ["lm_head.weight"]:
            hint += (
                " since tie_word_embeddings is false; if the head is the embedding, set that to true in model.config"
            )
        raise CheckpointError(f"{label} lacks {listed(missing, 'and', 3)}, which {hint}")
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise CheckpointError(f"{label} holds {listed(unknown, 'and', 3)}, for which its config has no use")
    for name, shape in shapes.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{label}: tensor {name} has shape {list(tensor.shape)}, but its config implies {list(shape)}"
            )
        if tensor.size != math.prod(shape) * SOURCE_ITEM_BYTES[tensor.dtype]:
            raise CheckpointError(f"{label}: tensor {name} is damaged: {tensor.size} bytes do not fit its shape")
