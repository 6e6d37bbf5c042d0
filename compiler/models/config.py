"""A decoder's geometry, whichever family's config.json it was read from."""

from dataclasses import dataclass, replace
from typing import Any

from recipec.compiler.models.shapes import (
    AttentionShape,
    BlendShape,
    DeltaShape,
    ExpertShape,
    LatentShape,
    NgramShape,
    SelectorShape,
    StreamShape,
)
from recipec.compiler.weight_table import share


@dataclass(frozen=True)
class Layer:
    delta: bool = False  # mixes tokens with the delta rule, not with attention
    experts: bool = False
    ngram_primes: tuple[int, ...] = ()  # the rows of each head in its n-gram table, if it has one


@dataclass(frozen=True)
class NgramTable:
    width: int  # of all heads together
    shards: int
    row_multiple: int


@dataclass(frozen=True)
class DecoderConfig:
    hidden: int
    intermediate: int  # of a layer with no experts
    layers: tuple[Layer, ...]
    attention: AttentionShape | LatentShape
    vocabulary: int  # rows of the embedding and the head
    max_positions: int
    norm_eps: float
    tied: bool
    rope_frequencies: tuple[float, ...]  # one to each pair of a head's rotary dimensions
    sliding_window: int | None = None  # set if any layer slides; the context must then fit in it
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gate_limit: float | None = None  # bounds both inputs of every SwiGLU

    experts: ExpertShape | None = None
    delta: DeltaShape | None = None
    selector: SelectorShape | None = None
    streams: StreamShape | None = None
    blending: BlendShape | None = None
    ngrams: NgramShape | None = None
    ngram_table: NgramTable | None = None
    mtp: Layer | None = None  # set if the MTP layer is compiled
    mtp_blanks_first_token: bool = False  # its first pair has zeros for an embedding
    full_checkpoints: bool = False  # a round keeps each row's recurrent matrices, not records to replay

    # How the checkpoint stores it.
    prefix: str = "model."
    mtp_prefix: str = "mtp."
    norms_plus_one: bool = False  # a norm multiplies by 1 + w
    delta_by_key_head: bool = False  # two projections, each of which holds a key head's share of several outputs

    @property
    def recurrent(self) -> bool:
        """Whether a request has state that its pages do not hold."""
        return self.delta is not None

    def per_rank(self, ranks: int) -> "DecoderConfig":
        """With one rank's heads and widths, as the weight table splits them. The vocabulary stays whole."""

        def shared(shape: Any, *fields: str) -> Any:
            own = (field for field in fields if hasattr(shape, field))
            return shape and replace(shape, **{field: share(getattr(shape, field), ranks) for field in own})

        return replace(
            self,
            intermediate=share(self.intermediate, ranks),
            attention=shared(self.attention, "heads", "kv_heads"),
            delta=shared(self.delta, "key_heads", "value_heads"),
            experts=shared(self.experts, "width", "shared_width"),
        )
