"""A model's logical weights, and what each is made from."""

from dataclasses import dataclass

from recipec.schema.buffers import DType


@dataclass(frozen=True)
class Part:
    """A checkpoint tensor, by its name there, with the shape that the config implies."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """Either checkpoint tensors stacked along their first dimension, or values computed from the config."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...] = ()
    values: tuple[float, ...] | None = None
    dtype: DType | None = None  # None: the bundle's
    random_mean: float = 0.0  # under `weights: random`, parts are replaced by uniform noise
    random_deviation: float = 0.02


WeightTable = dict[str, Weight]  # by logical name, in the order of use
