"""What to build, once a recipe has been held against its checkpoints and every default is settled."""

from dataclasses import dataclass
from typing import Any

from recipec.compiler.ir.weight_table import Quantize
from recipec.schema.buffers import DType
from recipec.schema.manifest import Entry


@dataclass(frozen=True)
class ModelSpec:
    role: str  # "target" or "drafter"; a weight's buffer is named f"{role}.{logical name}"
    config: dict[str, Any]  # config.json, with the recipe's values laid over it
    origin: str  # names the config in error messages
    random_weights: bool
    quantize: Quantize | None = None
    host_tables: bool = False  # its lookup tables stay in host memory
    host_embedding: bool = False  # and so does its embedding, unless that is its head too
    context: int | None = None  # that the recipe asks for
    mtp: bool = False  # its MTP layer is compiled too
    vision: bool = False  # and its vision tower
    processor: dict[str, Any] | None = None  # the config of that tower's image processor, if the checkpoint has one
    draft_block: int = 0  # rows; unless it is 0, its own DSpark layers are compiled too
    draft_layers: Quantize | None = None  # how its own MTP or DSpark layers are quantized
    draft_head: Quantize | None = None  # and the head that drafts read: a drafter's own, or a copy of a target's
    fp8_cache: bool = False  # of the target, whose drafter follows it
    rounds_caches: bool = True  # if the model was trained so
    full_checkpoints: bool = False  # the reference for the compact recurrent commit
    ranks: int = 1  # between which its weights are split
    drafts_for: "ModelSpec | None" = None  # the target of a stand-alone drafter
    untied_by_adapter: bool = False  # its checkpoint's config ties the head
    added_tokens: int = 0  # ids of a draft model's target past its own last
    plugin_digest: str = ""  # of all that a plugin's code asks for, so a change that matters changes this


@dataclass(frozen=True)
class DrafterSettings:
    kind: str
    steps: int  # of an MTP layer in one round, at most; copies may fill the rest of a wider one
    copies: bool
    reuse_selection: bool


@dataclass(frozen=True)
class Spec:
    target: ModelSpec
    drafter: ModelSpec | None
    drafter_settings: DrafterSettings
    dtype: DType
    vocabulary: int  # ids that can be emitted; a model's head may have more rows
    context: int
    catalog: tuple[Entry, ...]
    targets: tuple[str, ...]
    verifier: str = "generated"  # or "flashinfer"
    fp8_prefill: bool = False  # the target's layers round a prompt's rows to E4M3 before they meet FP8 weights
    ring_windows: tuple[int, ...] = ()  # layers with these windows keep their keys and values in rings, not in pages
    shown_taps: tuple[int, ...] = ()  # layers whose inputs ordinary decoding shows the host, to train a drafter on
