"""The attention of a batch's blocks, in torch and in kernels. Heads are [run, position, head, column].

In torch, most of a small drafter's step would go on narrow heads and on keys that no row sees.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.compiler.drafters.dspark.config import BlockMask
from recipec.tools.train import kernels

# mypy: allow-untyped-calls

_TILE, _WARPS = 64, 4  # rows or keys
_WIDTHS = (16, 32, 64, 128)  # of the heads that the kernels take


def turned(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """An RMSNorm of each head, and then RoPE. `cos` and `sin` are [position, pair]."""
    if _suits_kernels(x):
        fused: Tensor = _Turn.apply(x, gain, cos, sin, eps)
        return fused
    (low, high), cos, sin = F.rms_norm(x.float(), x.shape[3:], gain, eps).chunk(2, dim=3), cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3).to(x.dtype)


def attended(q: Tensor, k: Tensor, v: Tensor, firsts: Tensor, mask: BlockMask, size: int) -> Tensor:
    """The keys are a context that ends with the anchors, and then the rows of `q`: a block of `size` for each anchor.

    A row sees its own block, and the context before its anchor from the run's position in `firsts` on.
    """
    rows, context = q.shape[1], k.shape[1] - q.shape[1]
    reach = min(mask.reach or context, context)
    if _suits_kernels(q) and _suits_kernels(k):
        shapes = {"rows": rows, "context": context, "heads": q.shape[2], "kv_heads": k.shape[2], "width": q.shape[3]}
        constants = shapes | {"size": size, "reach": reach, "causal": mask.causal, "tile": _TILE}
        fused: Tensor = _Attend.apply(q, k, v, firsts, constants)
        return fused
    own, earlier = torch.arange(rows, device=q.device), torch.arange(context, device=q.device)
    back = (context - rows // size + own // size)[:, None] - earlier
    block = (own[:, None] // size == own // size) & (own[:, None] + size * (not mask.causal) >= own)
    before = (earlier >= firsts[:, None, None]) & (back > 0) & (back <= reach)
    visible = torch.cat([before, block.expand(len(q), -1, -1)], dim=2)[:, None]
    # Not every fused kernel that takes a mask takes groups of queries.
    k, v = (own.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for own in (k, v))
    q, k, v = (own.transpose(1, 2) for own in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)


def _suits_kernels(x: Tensor) -> bool:
    return kernels.run_on(x) and x.shape[1] % _TILE == 0 and x.shape[3] in _WIDTHS


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        runs, positions, heads, width = x.shape
        ctx.save_for_backward(x, gain, cos, sin)
        ctx.grid = runs * positions * heads // _TILE, 1, 1
        ctx.constants = {"positions": positions, "heads": heads, "half": width // 2, "eps": eps, "block": _TILE}
        tensors = {"x": x, "gain": gain, "cos": cos, "sin": sin, "out": torch.empty_like(x)}
        kernels.launch("turn", ctx.grid, tensors, _WARPS, **ctx.constants)
        return tensors["out"]

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, cos, sin = ctx.saved_tensors
        d_x, d_gains = torch.empty_like(x), gain.new_empty(ctx.grid[0], len(gain))
        tensors = {"x": x, "gain": gain, "cos": cos, "sin": sin, "d_out": given[0].contiguous()}
        kernels.launch("turn_back", ctx.grid, tensors | {"d_x": d_x, "d_gains": d_gains}, _WARPS, **ctx.constants)
        return d_x, d_gains.sum(0), None, None, None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, firsts: Tensor, constants: dict[str, int]) -> Tensor:
        out, shifts = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        tensors = {"q": q, "k": k, "v": v, "firsts": firsts, "out": out, "shifts": shifts}
        kernels.launch("attend", _grid(q), tensors, _WARPS, **constants)
        ctx.save_for_backward(*tensors.values())
        ctx.constants = constants
        return out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, firsts, out, shifts = ctx.saved_tensors
        d_q, d_k, d_v, means = map(torch.empty_like, (q, k, v, shifts))
        inputs = {"q": q, "k": k, "v": v, "firsts": firsts}
        found = {"shifts": shifts, "d_out": given[0].contiguous(), "means": means}
        kernels.launch(
            "attend_queries", _grid(q), inputs | {"out": out} | found | {"d_q": d_q}, _WARPS, **ctx.constants
        )
        kernels.launch("attend_keys", _grid(k), inputs | found | {"d_k": d_k, "d_v": d_v}, _WARPS, **ctx.constants)
        return d_q, d_k, d_v, None, None


def _grid(x: Tensor) -> tuple[int, int, int]:
    return x.shape[1] // _TILE, x.shape[2], len(x)
