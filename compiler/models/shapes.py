"""The geometry of each kind of layer, which a config gives to both the weight table and the blocks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AttentionShape:
    """A projected row holds the queries, keys and values, then any gates, then any selector's queries and key."""

    heads: int
    kv_heads: int
    head_size: int
    gated: bool = False  # the output is multiplied by the sigmoid of one gate to a query value


@dataclass(frozen=True)
class LatentShape:
    """Attention with one cached vector to a token, from which every head's key and value follow by a product.

    A projected row holds the queries' latent, then the cached one, then the selector's key, gates and head weights.
    """

    heads: int
    query_rank: int
    rank: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class SelectorShape:
    """Chooses the groups of tokens that a row attends to."""

    heads: int
    head_size: int
    group: int  # tokens to one compressed key
    budget: int  # groups


@dataclass(frozen=True)
class DeltaShape:
    """A Gated DeltaNet. A projected row holds q, k, v, the output gates z, then each value head's b, then its a.

    With a `floor`, it is Kimi Delta Attention, where each key channel has an a of its own. A projected row then holds
    q, k, v, the low-rank inputs of z and of a, which are as wide as a key, and b.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution over q, k and v
    gate: Literal["silu", "sigmoid"]
    floor: float = 0.0  # of the logarithm of a row's decay

    @property
    def decays(self) -> int:
        """Of one row."""
        return self.value_heads * (self.key_size if self.floor else 1)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class ExpertShape:
    experts: int
    chosen: int  # for each token
    width: int
    shared_width: int  # 0: no shared expert
    renormalized: bool  # the chosen experts' probabilities are scaled to sum to 1
    biased: bool = False  # scores take no softmax, the choice adds a bias to them, and a shared expert has no gate
    scale: float = 1.0  # of the chosen experts' shares
    scoring: Literal["sigmoid", "sqrtsoftplus"] = "sigmoid"  # if it is biased


@dataclass(frozen=True)
class StreamShape:
    """Hyperconnections. A residual row holds its streams one after another."""

    streams: int
    rank: int


@dataclass(frozen=True)
class BlendShape:
    """Manifold-constrained hyperconnections, which also blend the streams by a doubly stochastic matrix."""

    streams: int
    iterations: int  # of Sinkhorn's scaling
    eps: float
    carried: bool = False  # a block reads the streams by the shares that the block before it worked out


@dataclass(frozen=True)
class NgramShape:
    """A per-layer embedding of hashed n-grams."""

    longest: int  # tokens; also the convolution's dilation
    heads_per_length: int
    taps: int
    eos: int  # the token that cuts the hashed history

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length
