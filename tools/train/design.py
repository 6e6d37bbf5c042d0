"""Which drafter is trained, and its checkpoint in the layout of `speculators`.

The compiler reads each config that is written here, so the trainer and the engine agree on what it means.
"""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from recipec.compiler.drafters.dspark.config import Masks, open_block_drafter
from recipec.compiler.drafters.standalone import Standalone
from recipec.compiler.drafters.standalone_config import lifted
from recipec.compiler.ir.spec import ModelSpec
from recipec.compiler.layers.attention import AttentionShape
from recipec.compiler.layers.draft_block import BlockShape
from recipec.compiler.models.config import DecoderConfig
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import open_recipe
from recipec.compiler.resolve import resolve
from recipec.compiler.resolve.opening import OpenedModel
from recipec.compiler.weights.checkpoint import CONFIG_FILE
from recipec.compiler.weights.checkpoint.tensors import read_tensors
from recipec.compiler.weights.formats.registry import reader_of
from recipec.schema.errors import CheckpointError
from recipec.system.memos import replacing
from recipec.tools.fitting import Setting
from recipec.tools.train.target import Target

WEIGHTS_FILE = "model.safetensors"
HEAD, OFFSETS, FC = "lm_head.weight", "d2t", "fc.weight"
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"

_BLOCK = 7  # drafts, which fill a round of width 8
_TAPS = 4
_WINDOW = 512  # tokens. With one, a long context looks to the drafter like those that it was trained on
_MOST_LAYERS, _TARGET_LAYERS = 3, 12  # one for so many of the target's, each of which costs a round about as much
_VOCABULARY = range(256, 32768)  # of the head, whose softmax is most of a training step for a small target
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")


@dataclass(frozen=True)
class Design:
    config: dict[str, Any]  # config.json
    target: DecoderConfig

    @cached_property
    def model(self) -> Standalone[Masks]:
        spec = ModelSpec("drafter", lifted(self.config), "the new drafter's config", random_weights=False)
        return open_block_drafter("dspark", spec, self.target)

    @property
    def block(self) -> BlockShape:
        assert self.model.config.draft_block
        return self.model.config.draft_block

    @property
    def attention(self) -> AttentionShape:
        assert isinstance(self.model.config.attention, AttentionShape)
        return self.model.config.attention

    @property
    def reach(self) -> int:
        """Positions before a block that some layer sees."""
        return max(mask.reach or self.target.max_positions for mask in self.model.shape)

    @property
    def columns(self) -> int:
        """Of a position's row: its taps, then what the target's head reads."""
        return (len(self.model.fit.taps) + 1) * self.target.hidden

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that are trained, by their names in the checkpoint."""
        parts = (part for weight in self.model.weights.values() for part in weight.parts)
        return {part.name: part.shape for part in parts if part.name != HEAD}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def save(self, folder: Path, weights: dict[str, Tensor], head: Tensor, tokens: Tensor) -> None:
        """`tokens` are the ids of the head's rows. The config comes last, so a folder that has one is whole."""
        tensors = {name: values.detach().to("cpu", torch.bfloat16) for name, values in weights.items()}
        if len(tokens) < self.target.vocabulary:
            tensors[HEAD] = head.to("cpu", torch.bfloat16)
            tensors[OFFSETS] = tokens - torch.arange(len(tokens))
            tensors["t2d"] = torch.isin(torch.arange(self.target.vocabulary), tokens)
        with replacing(folder / WEIGHTS_FILE) as path:
            path.write_bytes(save(tensors, metadata={"format": "pt"}))  # `save_file` would let no other user read it
        with replacing(folder / CONFIG_FILE) as path:
            path.write_text(json.dumps(self.config, indent=2) + "\n")


def new_designs(target: Target) -> list[Design]:
    """From the deepest, for the caller to take the first that fits."""
    config, emitted = target.checked.resolved.models[0].model.config, target.checked.serving.vocabulary
    hidden, depth = config.hidden, len(config.layers)
    head_size = 128 if hidden >= 2048 else 64
    heads = min(32, max(2, 1 << (hidden // head_size - 1).bit_length()))  # a power of two, which ranks can share
    # The last tap is the latest that there is. The first still tells which token stood there, for copying.
    taps = sorted({min(depth - 1, 1 + round(index * (depth - 2) / (_TAPS - 1))) for index in range(_TAPS)})
    layer = {
        "intermediate_size": min(4 * hidden, 8192),
        "num_attention_heads": heads,
        "num_key_value_heads": max(2, min(8, heads // 2)),  # their values are all that a block learns of its context
        "attention_bias": True,  # so that a head can attend by position alone
        "head_dim": head_size,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "max_position_embeddings": config.max_positions,
        "sliding_window": _WINDOW,
    }
    # The mask is any token that has a trained embedding and is seldom written. In a causal block, the first rows can be
    # trained without the last.
    block = BlockShape(_BLOCK, emitted * 3 // 4, 0, min(256, hidden), "vanilla", "with_markov")
    vocabulary = min(emitted, max(_VOCABULARY.start, min(_VOCABULARY.stop, emitted // 3 // 128 * 128)))
    return [
        _design(target, layer | {"layer_types": ["sliding_attention"] * count}, block, taps, vocabulary, causal=True)
        for count in range(min(_MOST_LAYERS, max(1, depth // _TARGET_LAYERS)), 0, -1)
    ]


def open_existing(target: Target, name: str) -> OpenedModel:
    """Holds a drafter's folder or Hub id against the target, as a compile would."""
    overrides = [own for own in target.overrides if own != "drafter.kind=none"]
    written = open_recipe(target.source, [*overrides, Setting("drafter.checkpoint", name).override])
    resolved = resolve(written, ("cpu",), Reporter(True))
    if (kind := resolved.recipe.drafter.kind) not in ("dspark", "dflash"):
        raise CheckpointError(f"{name} is of kind {kind}; --from adapts dspark and dflash, so leave it out")
    return resolved.models[1]


def adapted_design(target: Target, existing: OpenedModel) -> Design:
    """A DFlash drafter gains a Markov head, which starts with no effect."""
    old, given = existing.model, existing.spec.config
    heads, block = old.config.attention, old.config.draft_block
    assert isinstance(old, Standalone) and isinstance(heads, AttentionShape) and block
    block = replace(block, markov_rank=block.markov_rank or min(256, old.config.hidden))
    block = replace(block, confidence=block.confidence or "with_markov")
    layer = {key: given[key] for key in _ROPE_KEYS if given.get(key) is not None} | {
        "intermediate_size": old.config.intermediate,
        "num_attention_heads": heads.heads,
        "num_key_value_heads": heads.kv_heads,
        "head_dim": heads.head_size,
        "attention_bias": heads.qkv_bias,
        "rms_norm_eps": old.config.norm_eps,
        "layer_types": ["sliding_attention" if mask.reach else "full_attention" for mask in old.shape],
        "sliding_window": max(mask.reach for mask in old.shape) or None,
    }
    causal = any(mask.causal for mask in old.shape)
    design = _design(target, layer, block, list(old.fit.taps), old.fit.vocabulary, causal)
    new = design.model
    pairs = {
        "a hidden size other than the target's": (old.config.hidden, new.config.hidden),
        "scaled embeddings or logits": (block, design.block),
        "its kind of RoPE": [(own.config.rope_frequencies, own.config.rope_gain) for own in (old, new)],
        "its attention masks": [[(mask.causal, mask.reach) for mask in own.shape] for own in (old, new)],
    }
    for what, (before, after) in pairs.items():
        if before != after:
            raise CheckpointError(
                f"{existing.spec.origin}: the speculators layout cannot hold {what}; leave out --from"
            )
    return design


def tensors_of(existing: OpenedModel) -> dict[str, Tensor]:
    """Its values, dequantized, by the names that they have in our layout."""
    assert existing.checkpoint
    tensors = {}
    for segments in read_tensors(existing.checkpoint, existing.model, Reporter(False)).segments.values():
        pieces = (piece for segment in segments for piece in segment.pieces)
        for part, piece in zip(segments[0].weight.parts, pieces, strict=True):
            tensors[part.name] = reader_of(piece.source).values(piece.rows).reshape(part.shape).clone()
    return tensors


def _design(
    target: Target, layer: dict[str, Any], block: BlockShape, taps: list[int], vocabulary: int, causal: bool
) -> Design:
    opened = target.checked.resolved.models[0]
    sizes = {
        "model_type": "qwen3",
        "vocab_size": opened.model.config.vocabulary,
        "hidden_size": opened.model.config.hidden,
        "num_hidden_layers": len(layer["layer_types"]),
        "use_sliding_window": bool(layer["sliding_window"]),
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    }
    proposal = {"proposal_type": "greedy", "speculative_tokens": block.drafts}
    verifier = {"name_or_path": target.location, "architectures": opened.spec.config.get("architectures") or []}
    config = {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": verifier,
        },
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": taps,
        "block_size": block.size,
        "mask_token_id": block.mask_token,
        "sample_from_anchor": not block.first_row,
        "draft_vocab_size": vocabulary,
        "markov_rank": block.markov_rank,
        "markov_head_type": block.markov_kind,
        "enable_confidence_head": True,
        "confidence_head_with_markov": block.confidence == "with_markov",
        "sliding_window_non_causal": not causal,
        "tie_word_embeddings": False,
        "transformer_layer_config": sizes | layer,
    }
    return Design(config, opened.model.config)
