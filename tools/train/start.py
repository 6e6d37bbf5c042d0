"""The weights that a training starts from, and the scales by which they are trained."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.tools.train.batches import Batches
from recipec.tools.train.design import FC, HEAD, MARKOV_IN, MARKOV_OUT, OFFSETS, Design
from recipec.tools.train.drafter import MARKOV_MAP
from recipec.tools.train.target import Ends

_MEASURED_ANSWERS = 64  # from which the sizes of the taps are taken
_MARKOV_SCALES = {MARKOV_IN: 2.0, MARKOV_OUT: 0.5}
_MARKOV_OUT_SIZE = 0.1
_MOST_FINAL = 2.0  # of the median column. The larger ones are near constants, and would only amplify noise
_FIRST_GAIN = 0.3  # of the last norm, since the first logits are noise
_ATTENTION_GAIN = 1.5  # of queries and of keys; at 1, a head cannot single out one position among hundreds
_FAST_PAIRS = 8  # of RoPE, which tell neighbouring positions apart
_POSITION_BIAS = 2.0  # the size of a bias against the rest of its head


def first_state(design: Design, ends: Ends, batches: Batches, existing: dict[str, Tensor]) -> dict[str, Any]:
    """A new head has the target's rows for the tokens that it writes most, and is never trained."""
    answers = range(min(len(batches.answers), _MEASURED_ANSWERS))
    squares = torch.stack([batches.anchor_rows(index).float().square().mean(0) for index in answers]).mean(0)
    sizes, hidden, chance = squares.sqrt().clamp(min=1e-4).cpu(), design.target.hidden, torch.Generator().manual_seed(0)
    rows = design.model.fit.vocabulary
    if OFFSETS in existing:
        tokens, order = (existing[OFFSETS] + torch.arange(rows)).sort()
        head = existing[HEAD][order]
        existing = existing | {name: existing[name][order] for name in existing.keys() & {MARKOV_OUT}}
    else:
        # Ties go to the lower id, which a BPE tokenizer gives to the more frequent token.
        tokens = torch.from_numpy(np.sort(np.argsort(-batches.token_counts(len(ends.head)), kind="stable")[:rows]))
        head = ends.head[tokens]

    shapes = design.shapes | {MARKOV_MAP: (design.block.markov_rank, hidden)}
    weights = {name: _initial(name, shape, chance) for name, shape in shapes.items()}
    scales = {name: torch.tensor(own) for name, own in _MARKOV_SCALES.items()}
    finals = sizes[-hidden:].clamp(max=_MOST_FINAL * sizes[-hidden:].median())  # the head is used to these sizes
    scales |= {FC: 1 / sizes[:-hidden], "norm.weight": finals}
    weights["norm.weight"] *= _FIRST_GAIN
    weights[MARKOV_OUT] = _main_columns(head, design.block.markov_rank, chance) / scales[MARKOV_OUT]
    if not existing:
        # The layers add to an embedding, and should not drown it.
        residual = _size(ends.embedding[tokens])
        scales |= {name: residual for name in weights if "o_proj" in name or "down_proj" in name}
        weights |= _looking_back(design)
    for name in weights.keys() & existing.keys():
        values = existing[name].float()
        if name not in scales and values.dim() == 2 and values.any():  # its steps are then in proportion
            scales[name] = _size(values) * values.shape[1] ** 0.5
        weights[name] = values / scales.get(name, 1)
    return {"weights": weights, "scales": scales, "head": head, "tokens": tokens, "steps": 0}


def _initial(name: str, shape: tuple[int, ...], chance: torch.Generator) -> Tensor:
    if len(shape) == 1:
        return torch.full(shape, _ATTENTION_GAIN if "q_norm" in name or "k_norm" in name else float("norm" in name))
    if any(part in name for part in ("o_proj", "down_proj", MARKOV_IN, MARKOV_MAP, "confidence_head")):
        return torch.zeros(shape)  # so that each part starts with no effect
    return torch.randn(shape, generator=chance) / (2 * math.sqrt(shape[1]))


def _main_columns(head: Tensor, rank: int, chance: torch.Generator) -> Tensor:
    """The head along about its leading principal axes, so that tokens which the target finds alike start alike."""
    values, axes = head.float() - head.float().mean(0), torch.randn(head.shape[1], rank, generator=chance)
    for _ in range(2):
        axes = torch.linalg.qr(values.T @ (values @ axes)).Q
    columns = F.pad(values @ axes, (0, rank - axes.shape[1]))
    return columns.div(_size(columns)).mul(_MARKOV_OUT_SIZE)


def _looking_back(design: Design) -> dict[str, Tensor]:
    """Biases by which one query of each group in the first layer attends to the position before its own.

    The target's state there says most about the next token, and only attention can fetch it.
    """
    shape, angles = design.attention, torch.tensor(design.model.config.rope_frequencies)
    fast = (torch.arange(len(angles)) < _FAST_PAIRS).float()
    fast *= _POSITION_BIAS * (shape.head_size / fast.sum()) ** 0.5 / 2
    queries = torch.zeros(shape.kv_heads, shape.heads // shape.kv_heads, shape.head_size)
    queries[:, 0] = torch.cat([fast * angles.cos(), -fast * angles.sin()])
    keys = F.pad(fast, (0, len(fast))).repeat(shape.kv_heads)
    return {"layers.0.self_attn.q_proj.bias": queries.flatten(), "layers.0.self_attn.k_proj.bias": keys}


def _size(values: Tensor) -> Tensor:
    return values.float().square().mean().sqrt().clamp(min=1e-6)
