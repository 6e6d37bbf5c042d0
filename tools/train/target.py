"""The target as training needs it: a bundle that shows its taps, and its embedding and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from recipec.compiler.check import Checked, check_recipe
from recipec.compiler.driver import compile_recipe
from recipec.compiler.recipe import open_recipe
from recipec.compiler.recipe.sources import user_path
from recipec.ops.matmul.layouts import dequantized
from recipec.runtime.bundle import Bundle
from recipec.runtime.devices.host import available_memory
from recipec.runtime.engine.memory import full_context_needs, graph_bytes, try_memory
from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS, pages_for
from recipec.schema.errors import DeviceError, RecipecError
from recipec.schema.manifest import Entry
from recipec.tools.gpus import Gpu

CONTEXT = 4096  # tokens of a prompt and its answer, at most


_DECODE = Entry("decode", 1, 1, speculation=False)
_USUAL_TOKENS = 640  # of a prompt and its answer so far, for which each running request should have pages
_CONCURRENCIES = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_CPU_CONCURRENCY = 32  # its matmuls gain nothing from more
_HOST_SHARE = 0.25  # of the available memory, for the taps of unfinished answers
_HEAD_ROWS = 4096  # that are dequantized at once
# The recipe's own drafter and shapes play no part in training.
_ORDINARY = ("drafter=", "drafter.kind=none", "widths=", "speculative_shapes=", "verifier=", "model.vision=false")


@dataclass(frozen=True)
class Target:
    source: str
    overrides: tuple[str, ...]
    gpu: Gpu
    checked: Checked

    @staticmethod
    def open(source: str, overrides: Sequence[str], gpu: Gpu) -> "Target":
        """Refuses one that no drafter can be trained for. No weights are downloaded."""
        ordinary = (*overrides, *_ORDINARY)
        checked = check_recipe(source, ordinary, gpu.target)
        spec = checked.resolved.spec.target
        if spec.random_weights:
            raise RecipecError(f"{checked.name} has random weights, so there is nothing to learn; give a checkpoint")
        if spec.plugin_digest:
            raise RecipecError(f"{checked.name} is a plugin model, which does not show a drafter its inner layers")
        if spec.ranks > 1:
            raise RecipecError(
                f"{checked.name} has parallel.tensor {spec.ranks}, and training runs on one GPU; if the model fits "
                "there, give --set parallel.tensor=1"
            )
        return Target(source, ordinary, gpu, checked)

    @property
    def location(self) -> str:
        """Its Hub id or its absolute folder, where other engines look for the embedding that a drafter borrows."""
        written = open_recipe(self.source, self.overrides)
        name = str(written.recipe.model.checkpoint)
        folder = written.origin.place(("model", "checkpoint")).folder / user_path(name)
        return str(folder.resolve()) if folder.is_dir() else name

    def compiled(self, folder: Path, taps: Sequence[int], request_bytes: int) -> Bundle:
        """Compiles it for the most requests that fit. Each keeps `request_bytes` of taps on the host."""
        most = min(_CPU_CONCURRENCY if self.gpu.is_host else 2**31, available_memory() * _HOST_SHARE // request_bytes)
        context = min(CONTEXT, self.checked.serving.context)
        for concurrency in (count for count in _CONCURRENCIES if count <= max(1, most)):
            capacities = {"concurrency": concurrency, "context": context, "prefill": "[64, 512]"}
            overrides = (*self.overrides, *(f"capacities.{key}={value}" for key, value in capacities.items()))
            if self.gpu.memory is None or self._fits(overrides, concurrency * min(_USUAL_TOKENS, context)):
                compiled = compile_recipe(
                    self.source, folder, targets=[self.gpu.target], overrides=overrides, shown_taps=taps
                )
                return Bundle.open(compiled.path)
        raise DeviceError(
            f"{self.checked.name} does not fit on the {self.gpu.name}, even for one request of {context} tokens; "
            "`recipec check RECIPE --gpu-memory SIZE` finds settings that fit"
        )

    def engine_bytes(self, bundle: Bundle) -> int:
        """What the engine needs of a GPU to run at its full speed."""
        serving, sizes = bundle.manifest.serving, bundle.manifest.arenas
        pages = serving.concurrency * pages_for(min(2 * _USUAL_TOKENS, serving.context))
        graphs = graph_bytes(((bundle.program(entry), False) for entry in bundle.manifest.catalog), self.gpu)
        return sum(full_context_needs(bundle.manifest, self.gpu).values()) + pages * sizes["pages"] + graphs

    def _fits(self, overrides: Sequence[str], tokens: int) -> bool:
        checked = check_recipe(self.source, overrides, self.gpu.target)
        plan = try_memory(checked, self.gpu.budget(checked) or 0, self.gpu, prefix_cache=False)
        return not plan.shortfall and plan.blocks["pages"] * PAGE_TOKENS >= tokens


@dataclass(frozen=True)
class Ends:
    """The target's embedding and head, on the host, with the values that its bundle computes with."""

    embedding: Tensor  # [token, hidden]
    head: Tensor  # [token, hidden]
    cap: float | None  # a soft one, on the logits
    vocabulary: int  # ids that it emits; the rows past them are padding

    @staticmethod
    def of(bundle: Bundle) -> "Ends":
        stored = bundle.stored_weights()

        def tensor(name: str) -> Tensor:
            with safe_open(stored[name].path, "pt") as file:
                values: Tensor = file.get_tensor(name)
            return values

        [op] = (op for op in bundle.program(_DECODE).ops if records.LOGITS in op.writes.values())
        embedding, attributes = tensor("target.embedding"), dict[str, Any](op.attributes)
        head = embedding if op.reads["weight"] == "target.embedding" else tensor(op.reads["weight"])
        if layout := attributes.get("layout"):
            extras = (tensor(op.reads[name]) if name in op.reads else None for name in ("scales", "factors", "order"))
            head = _values(layout, head, embedding, *extras)
        return Ends(embedding, head, attributes.get("cap"), bundle.manifest.serving.vocabulary)

    def capped(self, logits: Tensor) -> Tensor:
        return self.cap * (logits.float() / self.cap).tanh() if self.cap else logits


def _values(
    layout: str, codes: Tensor, like: Tensor, scales: Tensor | None, factors: Tensor | None, order: Tensor | None
) -> Tensor:
    """Dequantizes a matrix into the shape and dtype of `like`. `order` has each stored column's input, or -1."""
    values = torch.empty_like(like)
    columns = torch.arange(like.shape[1]) if order is None else order[0].argsort()[-like.shape[1] :]
    for rows in torch.split(torch.arange(len(like)), _HEAD_ROWS):
        values[rows] = dequantized(layout, codes, scales, factors, rows)[:, columns].to(like.dtype)
    return values
