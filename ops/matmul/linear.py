"""The matmul ops."""

from typing import Any

import torch
import torch.nn.functional as F

from recipec.ops.matmul import blas, fp8_inputs, fused, layouts
from recipec.ops.registry import In, MaybeIn, Out, op, op_with
from recipec.schema.layouts import LAYOUTS

_WIDEN_ELEMENTS = 1 << 20  # of a bfloat16 weight at a time, so that its float32 copy stays in the cache
_DEQUANTIZE_ELEMENTS = 1 << 18  # of a quantized weight, which takes more passes


@op_with(own.function for own in fused.PROLOGUES + fused.EPILOGUES)
def linear(
    x: In,
    weight: In,
    count: In,
    out: Out,
    scales: MaybeIn = None,
    factors: MaybeIn = None,
    order: MaybeIn = None,
    *,
    layout: str = "plain",
    first_column: int = 0,
    sections: int = 1,
    in_fp8: bool = False,
    x_run: int = 0,
    **folded: Any,
) -> None:
    """x @ weight.T, with what is `folded` in from `ops.matmul.fused`, in float32 and rounded once.

    A segment of a matrix fills the columns of `out` from `first_column` on, and takes its part of `bias` from there.

    With `sections`, each equal share of the weight's rows multiplies its own share of `x`. Nothing is folded into that.

    With `in_fp8`, which takes a weight of E4M3 codes, both operands are first rounded as `fp8_inputs` says.

    With `x_run`, the columns of `x` are as `fused.order_columns` leaves them.
    """
    live, step = int(count), len(weight) // sections
    if not live:
        return
    inputs = fp8_inputs.rounded_rows(x[:live].float()) if in_fp8 else x[:live].float()
    if x_run:
        inputs = torch.unflatten(inputs, 1, (-1, x_run // 2, 4, 2)).transpose(2, 3).flatten(1)
    parts = [
        multiplied(part, layout, weight, scales, factors, order, range(index * step, (index + 1) * step), in_fp8)
        for index, part in enumerate(inputs.chunk(sections, dim=1) if sections > 1 else [inputs])
    ]
    y = torch.cat(parts, dim=1) if sections > 1 else parts[0]
    y = fused.finished(y, folded | {"x": x, "count": count, "out": out, "first_column": first_column})
    out[:live, first_column : first_column + y.shape[1]] = y


@op
def linear_by_head(x: In, weight: In, count: In, out: Out, *, heads: int, first_input: int, transposed: bool) -> None:
    """Multiplies each head's own columns of `x`, from `first_input` on, by its own rows of `weight`.

    Those are [out, in], or [in, out] if `transposed`.
    """
    live, matrices = int(count), torch.unflatten(weight.float(), 0, (heads, -1))
    matrices = matrices if transposed else matrices.mT
    inputs = torch.unflatten(x[:live, first_input:][:, : heads * matrices.shape[1]].float(), 1, (heads, -1))
    out[:live] = (inputs.transpose(0, 1) @ matrices).transpose(0, 1).flatten(1)


def multiplied(
    x: torch.Tensor,
    layout: str,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    factors: torch.Tensor | None,
    order: torch.Tensor | None,
    rows: range,
    in_fp8: bool = False,
) -> torch.Tensor:
    """x times the transpose of these rows of a matrix, in float32."""
    if layout == "plain":
        return _matmul(x, weight[rows.start : rows.stop])
    if order is not None:  # its -1 takes the zero
        x = F.pad(x, (0, 1))[:, order[rows.start // (len(weight) // len(order))]]
    x = F.pad(x, (0, weight.shape[1] * LAYOUTS[layout].item_columns - x.shape[1]))
    part_rows = max(blas.PARTS, _DEQUANTIZE_ELEMENTS // x.shape[1] // blas.PARTS * blas.PARTS)
    parts = torch.split(torch.arange(rows.start, rows.stop), part_rows)

    def values(part: torch.Tensor) -> torch.Tensor:
        exact = layouts.dequantized(layout, weight, scales, factors, part)
        shares_scales = in_fp8 and layout == "mxfp8"
        return fp8_inputs.rounded_blocks(exact, scales[part]) if shares_scales and scales is not None else exact

    return torch.cat([_matmul(x, values(part)) for part in parts], dim=1)


def _matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.dtype != torch.float32:
        parts = torch.split(weight, max(1, _WIDEN_ELEMENTS // x.shape[1]))
        return torch.cat([_matmul(x, part.float()) for part in parts], dim=1)
    return blas.matmul(x, weight)
