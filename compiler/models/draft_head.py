"""`drafter.head`: a packed copy of a target's head, which only drafts read.

A draft needs no exact logits, since the verifier is given the distribution that it was really drawn from.
"""

from dataclasses import replace
from typing import Literal

from recipec.compiler.formats.bands import Bands, Quantize
from recipec.compiler.models.config import DecoderConfig
from recipec.compiler.weight_table import WeightTable
from recipec.schema.errors import CheckpointError

DRAFT_HEAD = "draft_head"
LAYOUTS: dict[Quantize, Literal["mxfp8", "nvfp4"]] = {"fp8": "mxfp8", "nvfp4": "nvfp4"}


def with_draft_head(weights: WeightTable, config: DecoderConfig, asked: Quantize | None) -> WeightTable:
    """It comes last, so that the other weights keep their places and their shards."""
    return weights | {DRAFT_HEAD: replace(weights[config.head], packing=LAYOUTS[asked])} if asked else weights


def refuse_packed_head(bands: Bands, label: str) -> None:
    """A tied head is not refused: an embedding is unpacked at compile time, and its copy stays as it is stored."""
    if DRAFT_HEAD in bands and "head" in bands and (head := bands["head"][0]).layout != "plain":
        raise CheckpointError(
            f"{label}: tensor {head.pieces[0].source.name} is {head.layout.upper()}, so drafts read a packed head "
            "already; remove drafter.head"
        )
