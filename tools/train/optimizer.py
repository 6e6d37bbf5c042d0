"""Muon for the layers' matrices, and AdamW for the rest. All that varies is on the device, so a step can be captured.

Muon is the work of Keller Jordan and others: it steps along the momentum, with all its singular values set to about 1.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from recipec.tools.train.design import MARKOV_IN, MARKOV_OUT

_MOMENTUM, _DECAY = 0.95, 0.1
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_SIZE = 0.2  # the root mean square of AdamW's usual step, which Muon's is given, so that they share a rate
_MOST_ROWS = 1024  # that are orthogonalized together, at 20 operations each for every parameter


class Optimizer:
    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        """Steps are orthogonalized in `dtype`."""
        self.rate = next(iter(weights.values())).new_zeros(())
        self._dtype = dtype
        vectors = [own for own in weights.values() if own.dim() == 1 or len(own) == 1]
        tables = [weights[MARKOV_IN], weights[MARKOV_OUT]]
        groups = [{"params": tables, "weight_decay": _DECAY}, {"params": vectors, "weight_decay": 0.0}]
        self._adam = torch.optim.AdamW(groups, self.rate, (0.9, 0.98), 1e-12, fused=True, capturable=self.rate.is_cuda)
        self._matrices = [own for own in weights.values() if all(own is not other for other in tables + vectors)]
        self._momenta = [torch.zeros_like(own) for own in self._matrices]

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        gradients = [own.grad for own in self._matrices if own.grad is not None]
        torch._foreach_lerp_(self._momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, self._momenta, _MOMENTUM)  # Nesterov's
        torch._foreach_mul_(self._matrices, 1 - self.rate * _DECAY)
        alike = defaultdict(list)
        for matrix, gradient in zip(self._matrices, gradients, strict=True):
            alike[_strips(matrix).shape[1:]].append((_strips(matrix), _strips(gradient)))
        for (_, columns), pairs in alike.items():
            steps = orthogonalized(torch.cat([gradient.to(self._dtype) for _, gradient in pairs]))
            size = self.rate * (-_ADAM_SIZE * math.sqrt(columns))
            for (matrix, _), step in zip(pairs, torch.split(steps, [len(own) for own, _ in pairs]), strict=True):
                matrix.addcmul_(step, size)

    def state(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict()["state"], "momenta": self._momenta}

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
        for group in self._adam.param_groups:
            group["lr"] = self.rate  # loading has copied it
        for own, saved in zip(self._momenta, state["momenta"], strict=True):
            own.copy_(saved)


def orthogonalized(x: Tensor) -> Tensor:
    """[matrix, row, column], with no more rows than columns."""
    a, b, c = _NEWTON_SCHULZ
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _strips(matrix: Tensor) -> Tensor:
    """A view [strip, row, column] of it or of its transpose, whichever is wide."""
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return torch.unflatten(wide, 0, (-1, max(rows for rows in range(1, _MOST_ROWS + 1) if len(wide) % rows == 0)))
