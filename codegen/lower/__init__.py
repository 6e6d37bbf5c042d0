"""One lowering for each op: it picks templates, grids and constants, and leaves the templates no arithmetic to do."""

from recipec.codegen.lower import attention, bookkeeping, chain, layers, product, sampling

__all__ = ["attention", "bookkeeping", "chain", "layers", "product", "sampling"]
