"""The ops of matrix multiplication, with plain or quantized weights."""

from recipec.ops.matmul import blas, fused, layouts, linear, pairs

__all__ = ["blas", "fused", "layouts", "linear", "pairs"]
