"""The tokens that a round would emit on held-out answers, worked out without running any round."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from recipec.runtime.messages import Sampling
from recipec.tools.train.batches import Batch, Batches
from recipec.tools.train.drafter import Drafter
from recipec.tools.train.target import Ends


@dataclass(frozen=True)
class Acceptance:
    """Tokens to a round that drafts a whole block, the target's own included. None: no such answer is held out."""

    sampled: float | None
    greedy: float | None

    def __str__(self) -> str:
        return ", ".join(f"{value:.2f} {name}" for name, value in vars(self).items() if value) + " tokens to a round"


def filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    """The probabilities from which the engine samples: after the temperature, top-k, top-p and then min-p."""
    scores = logits.float() / sampling.temperature
    if 0 < sampling.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[..., -1:], -torch.inf)
    chances = scores.softmax(-1)
    least = sampling.min_p * chances.amax(-1, keepdim=True)
    if sampling.top_p < 1:
        ranked = chances.sort(descending=True).values
        last = (ranked.cumsum(-1)[..., :-1] < sampling.top_p).sum(-1, keepdim=True)
        least = least.maximum(ranked.gather(-1, last))
    return F.normalize(chances * (chances >= least), p=1, dim=-1)


def expected_rounds(chances: NDArray[np.float32]) -> float:
    """`chances` [anchor, draft] are those that a draft is accepted once all before it have been."""
    anchors, drafts = chances.shape
    reached = np.pad(chances.cumprod(1), ((0, 0), (1, 1)), constant_values=(1, 0))
    starts = np.zeros(anchors + drafts + 1)  # the chance that a round starts at each anchor
    starts[0] = 1
    for anchor, exactly in enumerate(-np.diff(reached)):
        starts[anchor + 1 : anchor + drafts + 2] += starts[anchor] * exactly
    return float(starts[:anchors].sum())


class HeldOut:
    """Given that rejection sampling has emitted x, the chance that x was an accepted draft is min(1, q(x) / p(x))."""

    def __init__(self, batches: Batches, ends: Ends, sampling: Sampling, device: torch.device) -> None:
        self._batches, self._sampling = batches, sampling
        head = ends.head[: ends.vocabulary].to(device)  # it is too large to stay there
        self._p: dict[int, Tensor] = {}  # by sampled answer: [anchor], of the token that follows it
        for index, answer in enumerate(batches.answers):
            if not answer.greedy:
                finals = batches.anchor_rows(index)[:, -head.shape[1] :].to(head.dtype)
                following = torch.tensor(answer.tokens[answer.prompt + 1 :], device=device)
                chances = filtered(ends.capped(F.linear(finals, head)), sampling)
                self._p[index] = chances.gather(1, following[:, None])[:, 0].cpu()

    @torch.no_grad()
    def measure(self, drafter: Drafter, tokens: Tensor) -> Acceptance:
        """`tokens` are the ids of the head's first rows, in order. Any other rows are padding."""
        chances = [self._chances(drafter, tokens, batch) for batch in self._batches.covering()]
        rest, length = torch.cat(chances).flatten(0, 1).cpu(), self._batches.layout.anchors
        emitted, rounds, drafts = [0, 0], [0.0, 0.0], rest.shape[1]
        for index, answer in enumerate(self._batches.answers):
            q, rest = rest[: answer.anchors], rest[-(-answer.anchors // length) * length :]
            if not answer.greedy:
                p = F.pad(self._p[index], (0, drafts - 1), value=1).unfold(0, drafts, 1)
                q = torch.where(q > 0, q / p, 0).clamp(max=1)  # rounding may have put a token just outside p's filter
            emitted[answer.greedy] += answer.anchors
            rounds[answer.greedy] += expected_rounds(q.numpy())
        return Acceptance(*(own / count if own else None for own, count in zip(emitted, rounds, strict=True)))

    def _chances(self, drafter: Drafter, tokens: Tensor, batch: Batch) -> Tensor:
        """[run, anchor, draft], of the text's own token."""
        logits = drafter.logits(drafter(batch))[..., : len(tokens)]
        following = batch.tokens[:, 1:].unfold(1, batch.drafts, 1)
        rows = torch.searchsorted(tokens, following.contiguous()).clamp(max=len(tokens) - 1)
        q = filtered(logits, self._sampling).gather(3, rows[..., None])[..., 0]
        return torch.where(batch.greedy[:, None, None], logits.argmax(3) == rows, q) * (tokens[rows] == following)
