"""How far the drafter's distributions q are from the target's p.

The logits are most of a small drafter's memory traffic, so their gradient is worked out at once, and replaces them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.codegen.kernel import power_of_two
from recipec.tools.train import kernels
from recipec.tools.train.drafter import Drafts

# mypy: allow-untyped-calls

_BLOCK, _WARPS = 4096, 8
_LEAST_REACH = 0.3  # the weight of a draft after one that is never accepted, against that one's


def loss_of(drafts: Drafts, head: Tensor, p: Tensor, sharpness: Tensor, known: Tensor, share: Tensor) -> Tensor:
    """Mixes the cross-entropy with a `share` of the L1 distance, which is twice the chance of a rejection.

    `p` [run, span, token] and `known` [run, span] are by position. `sharpness` [run] is 1 / temperature. A draft counts
    for as much as a round is likely to reach it.
    """
    inputs = torch.cat([drafts.hidden, drafts.markov], dim=3) * sharpness[:, None, None, None]
    losses, accepted = _Distance.apply(inputs, head, drafts.markov_out[: len(head)], p, share)
    rating = F.binary_cross_entropy_with_logits(drafts.confidences.float(), accepted, reduction="none")
    passed = (_LEAST_REACH + (1 - _LEAST_REACH) * accepted).log()
    weights = (passed.cumsum(2) - passed).exp() * known.unfold(1, accepted.shape[2], 1)
    total: Tensor = ((losses + rating) * weights).sum() / weights.sum()
    return total


def compare(logits: Tensor, p: Tensor, share: Tensor) -> Tensor:
    """Returns [run, anchor, draft, 2]: the cross-entropy, and the chance of acceptance. `logits` become a gradient."""
    p = p.unfold(1, logits.shape[2], 1).transpose(2, 3)  # a view: neighbouring anchors draft the same positions
    log_q = logits.log_softmax(3, dtype=torch.float32)
    q = log_q.exp()
    short = q * (q < p)
    logits.copy_((1 - share) * (q - p) + 2 * share * (q * short.sum(3, keepdim=True) - short))
    return torch.stack([-(p * log_q).sum(3), q.minimum(p).sum(3)], dim=3)


def fused_compare(logits: Tensor, p: Tensor, share: Tensor) -> Tensor:
    runs, anchors, drafts, tokens = logits.shape
    figures = logits.new_empty((runs, anchors, drafts, 2), dtype=torch.float32)
    tensors, block = {"logits": logits, "p": p, "share": share, "figures": figures}, min(_BLOCK, power_of_two(tokens))
    kernels.launch("compare", (drafts, anchors, runs), tensors, _WARPS, tokens=tokens, block=block)
    return figures


class _Distance(torch.autograd.Function):
    """The head and the Markov head's output are one matmul, of which only the latter's columns are trained."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, head: Tensor, trained: Tensor, p: Tensor, share: Tensor) -> Any:
        both = torch.cat([head, trained], dim=1)
        logits = F.linear(inputs, both)
        entropy, accepted = (fused_compare if kernels.run_on(logits) else compare)(logits, p, share).unbind(3)
        ctx.save_for_backward(logits, both, inputs[..., head.shape[1] :])
        ctx.mark_non_differentiable(accepted := accepted.clamp(max=1))
        return (1 - share) * entropy + 2 * share * (1 - accepted), accepted

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        gradient, both, markov = ctx.saved_tensors
        weights = given[0][..., None].to(gradient.dtype)
        return gradient @ both * weights, None, gradient.flatten(0, 2).T @ (markov * weights).flatten(0, 2), None, None
