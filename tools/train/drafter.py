"""DSpark in torch, for all the anchors of a batch at once. `compiler/drafters/dspark/` runs the same for one."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.tools.train.attention import attended, turned
from recipec.tools.train.batches import Batch
from recipec.tools.train.design import MARKOV_IN, MARKOV_OUT, Design

# Takes the target's embedding of a token to a part of its Markov embedding, so that rare tokens learn from their like.
MARKOV_MAP = "markov_head.map"

_MAPPED_ROWS = 8192  # at once, when the map is added to the table


class Drafts(NamedTuple):
    """By [run, anchor, draft]. Each follows the text's own tokens, as in a round that has accepted all before it."""

    hidden: Tensor  # what the head reads
    markov: Tensor  # what `markov_out` reads
    confidences: Tensor  # logits
    markov_out: Tensor  # [head row, rank]


@dataclass(frozen=True)
class Drafter:
    design: Design
    weights: dict[str, Tensor]  # those that are trained, by their names in the checkpoint
    # By which some of them are multiplied, or their columns. Taps and embeddings differ in size by thousands, and an
    # optimizer's steps do not.
    scales: dict[str, Tensor]
    head: Tensor  # [draft vocabulary, hidden], in the dtype of the arithmetic
    mask_embedding: Tensor  # [hidden]

    @torch.no_grad()
    def saved_weights(self, embedding: Tensor) -> dict[str, Tensor]:
        weights = {name: self._scaled(name) for name in self.weights}
        across = weights.pop(MARKOV_MAP)
        mapped = [F.linear(_unit(own.to(across)), across) for own in torch.split(embedding, _MAPPED_ROWS)]
        return weights | {MARKOV_IN: weights[MARKOV_IN] + torch.cat(mapped)}

    def logits(self, drafts: Drafts) -> Tensor:
        return F.linear(drafts.hidden, self.head) + F.linear(drafts.markov, drafts.markov_out)

    def __call__(self, batch: Batch) -> Drafts:
        block, embeddings = self.design.block, batch.embeddings.to(self.head.dtype)
        hidden = self._backbone(batch, embeddings[:, : batch.anchors])
        token = F.embedding(batch.tokens[:, :-1], self.weights[MARKOV_IN]) * self.scales[MARKOV_IN]
        token = token.to(hidden.dtype) + F.linear(_unit(embeddings), self._weight(MARKOV_MAP))
        places = [0] * block.first_row + list(range(batch.drafts))  # a row may draft nothing
        token = torch.stack([token[:, place : place + batch.anchors] for place in places], dim=2)
        stepped = self._markov(hidden, token)
        if block.first_row:
            hidden, token, stepped = (own[:, :, block.first_row :] for own in (hidden, token, stepped))
        rated = torch.cat([hidden, token], dim=3) if block.confidence == "with_markov" else hidden
        return Drafts(hidden, stepped, self._linear(rated, "confidence_head.proj")[..., 0], self._weight(MARKOV_OUT))

    def _backbone(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """RoPE sees only differences of positions, so all runs count theirs from the start of their context."""
        (runs, context), size, device = (
            batch.taps.shape[:2],
            self.design.block.first_row + batch.drafts,
            self.head.device,
        )
        features = self._norm(self._linear(batch.taps.to(self.head.dtype), "fc"), "hidden_norm")
        masks = self.mask_embedding.to(self.head.dtype).expand(runs, batch.anchors, size - 1, -1)
        x = torch.cat([embeddings[:, :, None], masks], dim=2).flatten(1, 2)
        rows = torch.arange(x.shape[1], device=device)
        anchors = context - batch.anchors + rows // size
        positions = torch.cat([torch.arange(context, device=device), anchors + rows % size])
        angles = positions[:, None] * self._frequencies
        turns = [own * self.design.model.config.rope_gain for own in (angles.cos(), angles.sin())]
        for index, mask in enumerate(self.design.model.shape):
            layer = f"layers.{index}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            both, name = torch.cat([features, normed], dim=1), f"{layer}.self_attn"
            q, k, v = (
                self._heads(own, f"{name}.{side}", turns) for own, side in ((normed, "q"), (both, "k"), (both, "v"))
            )
            x = x + self._linear(attended(q, k, v, batch.firsts, mask, size).flatten(2), f"{name}.o_proj")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{side}_proj") for side in ("gate", "up"))
            x = x + self._linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")
        return self._norm(x, "norm").view(runs, batch.anchors, size, -1)

    def _heads(self, x: Tensor, name: str, turns: list[Tensor]) -> Tensor:
        """`x` has the last of the positions in `turns`. Values have no norm, and are not turned."""
        split = self._linear(x, f"{name}_proj").view(*x.shape[:2], -1, self.design.attention.head_size)
        if f"{name}_norm.weight" not in self.weights:
            return split
        cos, sin = (own[-x.shape[1] :] for own in turns)
        return turned(split, self._scaled(f"{name}_norm.weight"), cos, sin, self.design.model.config.norm_eps)

    def _markov(self, hidden: Tensor, token: Tensor) -> Tensor:
        if (kind := self.design.block.markov_kind) == "vanilla":
            return token
        if kind == "gated":
            return self._linear(torch.cat([hidden, token], dim=3), "markov_head.gate_proj").sigmoid() * token
        state, outputs = torch.zeros_like(token[:, :, 0]), []
        for own in torch.cat([token, hidden], dim=3).unbind(2):
            keep, candidate, output = self._linear(torch.cat([state, own], dim=2), "markov_head.joint_proj").chunk(3, 2)
            state = keep.sigmoid() * state + (1 - keep.sigmoid()) * candidate.tanh()
            outputs.append(output.tanh())
        return torch.stack(outputs, dim=2)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return F.linear(x, self._weight(f"{name}.weight"), bias)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self._weight(f"{name}.weight"), self.design.model.config.norm_eps)

    def _weight(self, name: str) -> Tensor:
        return self._scaled(name).to(self.head.dtype)

    def _scaled(self, name: str) -> Tensor:
        return self.weights[name] * self.scales[name] if name in self.scales else self.weights[name]

    @cached_property
    def _frequencies(self) -> Tensor:
        return torch.tensor(self.design.model.config.rope_frequencies, device=self.head.device)


def _unit(embeddings: Tensor) -> Tensor:
    return F.rms_norm(embeddings, embeddings.shape[-1:], eps=1e-12)
