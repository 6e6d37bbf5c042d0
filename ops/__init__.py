"""The op set. Each op is a plain torch function: the CPU device runs it, and its kernels are tested against it.

A parameter's annotation says whether the op reads or writes that buffer; keyword-only parameters are attributes,
fixed at compile time. Stored programs name ops and their parameters, so both may be added to but never renamed.
"""

from recipec.ops import (
    attention,
    chain,
    drafting,
    experts,
    fill,
    latents,
    layers,
    logprobs,
    ngrams,
    packing,
    product,
    ranks,
    recurrence,
    rings,
    rows,
    sampling,
    selection,
    standalone,
    state,
    streams,
    transaction,
    vision,
    windows,
)
from recipec.ops.registry import OPS

__all__ = [
    "OPS",
    "attention",
    "chain",
    "drafting",
    "experts",
    "fill",
    "latents",
    "layers",
    "logprobs",
    "ngrams",
    "packing",
    "product",
    "ranks",
    "recurrence",
    "rings",
    "rows",
    "sampling",
    "selection",
    "standalone",
    "state",
    "streams",
    "transaction",
    "vision",
    "windows",
]
