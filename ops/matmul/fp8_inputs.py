"""The roundings of a matmul whose operands are both E4M3, as `model.prefill_activations: fp8` asks for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recipec.schema.layouts import LAYOUTS

BLOCK = LAYOUTS["fp8"].scale_columns  # whose sum takes one scale of the weight
LEAST_PEAK = 2.0**-100  # of a row, so that its scale has an inverse
EXPONENT_BITS = 0x7F800000  # of a float32
PAST_LARGEST = 0x1FFFFF  # carries into the exponent of a float32 whose mantissa is above that of 448


def rounded_rows(x: Tensor) -> Tensor:
    """Each row's scale is the least power of two at which none of its values is clipped."""
    peak = x.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK)
    return _rounded(x, ((peak.view(torch.int32) + PAST_LARGEST) & EXPONENT_BITS).view(torch.float32) / 256)


def rounded_blocks(values: Tensor, scales: Tensor) -> Tensor:
    """MXFP8 `values` under the largest of their `scales` in each block, which changes only those near zero."""
    columns, run = values.shape[1], LAYOUTS["mxfp8"].scale_columns
    exponents = F.pad(scales[:, : columns // run], (0, -columns % BLOCK // run)).view(len(values), -1, BLOCK // run)
    largest = (exponents.amax(2, keepdim=True).int() << 23).clamp(min=1 << 22).view(torch.float32)
    blocks = F.pad(values, (0, -columns % BLOCK)).view(len(values), -1, BLOCK)
    return _rounded(blocks, largest).flatten(1)[:, :columns].contiguous()


def _rounded(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).to(torch.float8_e4m3fn).float() * scale
