"""The models that can be compiled. Opening one imports no torch, so that an unchanged recipe is quick to check."""

from dataclasses import dataclass

from recipec.compiler.models.dense_config import DenseConfig, read_dense_config
from recipec.compiler.models.dense_weights import dense_tensors, dense_weights
from recipec.compiler.spec import ModelSpec
from recipec.compiler.weight_table import WeightTable
from recipec.schema.shards import StoredTensor


@dataclass(frozen=True)
class Model:
    role: str
    config: DenseConfig
    weights: WeightTable

    def select_tensors(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The tensors of a checkpoint that must match the weight table's parts, one for one."""
        return dense_tensors(self.config, stored)


def open_model(spec: ModelSpec) -> Model:
    config = read_dense_config(spec)
    return Model(spec.role, config, dense_weights(config))
