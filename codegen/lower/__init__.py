"""One lowering for each op: it picks templates, grids and constants, and leaves the templates no arithmetic to do."""

from recipec.codegen.lower import (
    attention,
    blending,
    bookkeeping,
    chain,
    experts,
    fill,
    latents,
    layers,
    ngrams,
    product,
    ranks,
    recurrence,
    rings,
    sampling,
    selection,
    streams,
)

__all__ = [
    "attention",
    "blending",
    "bookkeeping",
    "chain",
    "experts",
    "fill",
    "latents",
    "layers",
    "ngrams",
    "product",
    "ranks",
    "recurrence",
    "rings",
    "sampling",
    "selection",
    "streams",
]
