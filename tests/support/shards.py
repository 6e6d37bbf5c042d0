"""Takes a hand-made weight table through to shards, and reads them back."""

import torch
from safetensors.torch import load_file, save_file

from recipec.compiler.emit import shards
from recipec.compiler.ir.weight_table import Weight
from recipec.compiler.models.model import Model
from recipec.compiler.weights.checkpoint.tensors import CheckpointTensors
from recipec.compiler.weights.formats.declared import declared_in
from recipec.compiler.weights.formats.matching import match_tensors
from recipec.compiler.weights.formats.segments import choose_segments
from recipec.compiler.weights.formats.shares import rank_segments
from recipec.ops.matmul.layouts import dequantized
from recipec.schema.codec import record_of_file
from recipec.schema.shards import read_header
from tests.support.front_end import QUIET
from tests.support.quantized import encoded, named


def noise(*shape, seed=0):
    """Its size varies by row and by column, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    values, by_row, by_column = (torch.randn(size, generator=generator) for size in (shape, shape[:-1], shape[-1:]))
    return values * by_row[..., None].exp() * by_column.exp()


def stacked(*parts, quant="projection", **fields):
    rows = sum(sum(map(len, part.rows)) if part.rows else part.shape[0] for part in parts)
    return Weight((rows, parts[0].shape[1]), parts, quant=quant, **fields)


def stored_as(formats):
    """From each Part to its format, or None. Gives the checkpoint's tensors, and each part's values."""
    tensors, twins = {}, []
    for seed, (part, name) in enumerate(formats.items()):
        values = noise(*part.shape, seed=seed)
        own, twin = encoded(values, name) if name else ({"": values}, values)
        tensors |= {named(part.name, suffix): tensor for suffix, tensor in own.items()}
        twins.append(twin)
    return tensors, twins


class Written:
    """The bundle's form of one weight, or of one rank's share of it."""

    def __init__(self, folder, weight, tensors, quantize=None, dtype="float32", rank=0, ranks=1, config=None):
        source, table = folder / "model.safetensors", {"w": weight}
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, source)
        pieces = match_tensors(table, read_header(source), "model", declared_in(config or {}))
        segments = choose_segments(table, pieces, quantize, "model", ranks)
        stored = CheckpointTensors(segments, {source: record_of_file(source).sha256})
        plan = shards.plan_shards(Model("target", None, table, ranks), stored, dtype)[rank]
        segments = rank_segments(segments, ranks)[rank]
        path = folder / plan.shard.file
        path.unlink(missing_ok=True)
        assert shards.write_shards([plan], folder, folder, None, QUIET) == {plan.shard.file: record_of_file(path)}
        written = load_file(path)
        self.key, self.layouts = plan.shard.key, [segment.layout for segment in segments["w"]]
        self._held_as = [segment.held_as for segment in segments["w"]]
        self._columns = segments["w"][0].shape[-1]
        self.arrays = [
            {operand: written[f"target.{array.name}"].clone() for operand, array in segment.arrays(dtype).items()}
            for segment in segments["w"]
        ]

    @property
    def values(self):
        """In the checkpoint's order of columns."""
        return torch.cat([self._values(*segment) for segment in zip(self._held_as, self.arrays, strict=True)])

    def _values(self, layout, own):
        rows = len(own["weight"])
        values = dequantized(layout, own["weight"], own.get("scales"), own.get("factors"), torch.arange(rows))
        if (order := own.get("order")) is not None:
            places = order.repeat_interleave(rows // len(order), 0).long() % (self._columns + 1)
            values = torch.zeros(rows, self._columns + 1).scatter_add(1, places, values)
        return values[:, : self._columns]
