"""What to build, once a recipe has been held against its checkpoints and every default is settled."""

from dataclasses import dataclass
from typing import Any

from recipec.schema.buffers import DType
from recipec.schema.manifest import Entry


@dataclass(frozen=True)
class ModelSpec:
    role: str  # "target" or "drafter"; a weight's buffer is named f"{role}.{logical name}"
    config: dict[str, Any]  # config.json, with the recipe's values laid over it
    origin: str  # names the config in error messages
    random_weights: bool


@dataclass(frozen=True)
class Spec:
    target: ModelSpec
    drafter_kind: str
    drafter: ModelSpec | None
    dtype: DType
    vocabulary: int  # ids that can be emitted; a model's head may have more rows
    context: int
    catalog: tuple[Entry, ...]
    targets: tuple[str, ...]
    verifier: str = "generated"  # or "flashinfer"
