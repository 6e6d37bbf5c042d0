"""How far one model's logits lie from another's at the same positions."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

LEADING = 10  # tokens, whose overlap is counted


@dataclass(frozen=True)
class Divergence:
    """Each field has one value to a position, in float64."""

    squared_error: Tensor  # of the logits
    squared_size: Tensor  # of the reference's logits
    kl: Tensor  # nats: KL(reference || found)
    same_top: Tensor  # 1 where both have the same likeliest token
    overlap: Tensor  # the share of the reference's leading tokens that lead in the other too

    @property
    def relative_l2(self) -> float:
        """Of all positions' logits as one vector."""
        return float((self.squared_error.sum() / self.squared_size.sum()).sqrt())


def divergence(references: Iterable[Tensor], founds: Iterable[Tensor]) -> Divergence:
    """Takes the [position, token] logits of passages of one length. The result's fields are [passage, position]."""
    passages = [
        _fields(reference.double(), found.double()) for reference, found in zip(references, founds, strict=True)
    ]
    return Divergence(*map(torch.stack, zip(*passages, strict=True)))


def _fields(reference: Tensor, found: Tensor) -> tuple[Tensor, ...]:
    p, q = reference.log_softmax(1), found.log_softmax(1)
    shared = reference.topk(LEADING).indices[:, :, None] == found.topk(LEADING).indices[:, None]
    return (
        (found - reference).square().sum(1),
        reference.square().sum(1),
        (p.exp() * (p - q)).sum(1),
        (reference.argmax(1) == found.argmax(1)).double(),
        shared.any(2).double().mean(1),
    )
