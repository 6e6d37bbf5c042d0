"""A model's first layers on the device, under one tile after another."""

import itertools
import statistics
from collections.abc import Callable, Container
from contextlib import closing
from dataclasses import astuple, dataclass, replace

import numpy as np

from recipec.codegen.build import build_kernels, compile_all
from recipec.codegen.kernels.matmul.multiply import matmul_of
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import Matmul, MatmulTile
from recipec.codegen.tuning.tile_candidates import candidates
from recipec.compiler.ir.graph import Graph
from recipec.compiler.ir.rows import Lanes, Spans, pack_rows
from recipec.compiler.ir.spec import ModelSpec, Spec
from recipec.compiler.passes import fusion, programs
from recipec.compiler.passes.activations import multiply_in_fp8
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.compiler.passes.held_weights import Held, held
from recipec.compiler.resolve.opening import OpenedModel
from recipec.ops.matmul import pairs
from recipec.runtime.devices.base import Device
from recipec.schema import records
from recipec.schema.buffers import FRAMES, pages_for
from recipec.schema.manifest import CudaTarget, Entry
from recipec.schema.program import Program
from recipec.schema.targets import SHARED_KIB

OpenDevice = Callable[[CudaTarget, Callable[[str], bytes]], Device]

_MATMULS = ("linear", "linear_pair", "expert_linear", "route_and_multiply", "multiply_and_sum")
_LAYERS = 8  # enough for two with attention in a hybrid model
_SMALL_TABLES = {"ngram_vocab_size_base": 1000, "engram_vocab_size": 1000, "engram_num_embeddings": None}
_CONTEXT = 512  # tokens before a round's rows
_PREFETCHES = (0, 256, 512, 1024, 2048, 4096)
_GAIN = 0.999  # a candidate must beat the best by this factor, or it is noise


@dataclass(frozen=True)
class Measured:
    key: str
    tile: tuple[int, ...]
    saving: float  # seconds, in one pass over these layers


def cut_model(opened: OpenedModel) -> tuple[ModelSpec, Held]:
    """One rank's share of the first layers, in the checkpoint's formats, as a model that needs no other rank."""
    config = opened.spec.config | _SMALL_TABLES | {"num_hidden_layers": min(_LAYERS, len(opened.model.config.layers))}
    spec = replace(
        opened.spec, role="target", config=config, random_weights=True, mtp=False, draft_block=0, draft_head=None
    )
    cut = opened.reopened(spec)
    model, segments = cut.model, cut.segments()
    if opened.checkpoint and not opened.spec.random_weights:
        stored = opened.segments()
        segments |= {name: stored[name] for name, own in model.weights.items() if not own.lookup and not own.values}
    return replace(spec, ranks=1), held(spec, model, segments)


def _starts(matmul: Matmul, tile: MatmulTile) -> list[MatmulTile]:
    """The ways in which it may begin while the launch before it runs."""
    sizes = (0,) if matmul.weight_left else _PREFETCHES
    return [replace(tile, prefetch=size, spread=spread) for size in sizes for spread in (0, 1)]


class Layers:
    """Those layers and the head, over a fixed number of rows, with no commit."""

    def __init__(self, spec: Spec, model: tuple[ModelSpec, Held], rows: int, target: str, opener: OpenDevice) -> None:
        self.rows, self.target, self._opener, (own, share) = rows, target, opener, model
        spec = replace(spec, target=own, drafter=None, context=_CONTEXT + rows, catalog=(Entry("fill"),))
        self.storage, graphs = programs.trace_some(spec, [share], spec.catalog)
        self.fill = graphs[Entry("fill")]
        self.width = rows if rows > 128 else min(rows, records.MAX_WIDTH)
        self.lanes = rows // self.width
        self.spans = self.storage.declare("spans", "state", "weights", "int32", (self.lanes, records.Span.SIZE))
        self.graph, network = Graph(self.storage, spec.dtype), share.model
        self.weights = network.weights
        self.tokens = min(1000, self.storage.buffers["target.embedding"].shape[0])
        packed = pack_rows(self.graph, Spans(self.spans, (Lanes(self.lanes, self.width, prompt=rows > 128),)), "inputs")
        x = network.body(self.graph, packed)
        if rows > 128 and spec.fp8_prefill:
            multiply_in_fp8(self.graph)
        if rows <= 128:
            network.head(self.graph, packed, x)
        fusion.fuse(self.graph)
        fuse_attention(self.graph)
        matmuls = (
            matmul_of(part, {parameter: self.graph[name] for parameter, name in part.buffers.items()})
            for op in self.graph.ops
            if op.name in _MATMULS
            for part in pairs.parts_of(op)
        )
        self.matmuls = {matmul.key: matmul for matmul in matmuls}

    def tune(self, skipped: Container[str]) -> list[Measured]:
        table = tiles.measured_tiles(self.target)
        if not (matmuls := {key: matmul for key, matmul in self.matmuls.items() if key not in skipped}):
            return []
        table |= {key: tiles.matmul_tile(self.target, "bfloat16", matmul) for key, matmul in matmuls.items()}
        savings = [self.improve({key: list(candidates(matmul, self.target)) for key, matmul in matmuls.items()})]
        if self.rows <= 64:
            savings.append(self.improve({key: _starts(matmul, table[key]) for key, matmul in matmuls.items()}))
        return [Measured(key, astuple(table[key]), sum(saved[key] for saved in savings)) for key in matmuls]

    def improve(self, choices: dict[str, list[MatmulTile]]) -> dict[str, float]:
        """Changes one matmul's tile at a time, and keeps what is faster. Returns the seconds that each saves."""
        table = tiles.measured_tiles(self.target)
        sources: programs.Sources = {self.target: {}}
        fill = programs.finish("fill", self.fill, sources)
        before = dict(table)
        plans = [programs.finish("layers", self.graph, sources)]
        for row in itertools.zip_longest(*choices.values()):
            table |= {key: tile for key, tile in zip(choices, row, strict=True) if tile}
            plans.append(programs.finish("layers", self.graph, sources))
        table |= before
        jobs = [(self.target, source) for source in sources[self.target].values()]
        for (_, source), made in zip(jobs, compile_all(jobs, lambda done, total: None), strict=True):
            if made["shared_bytes"] > SHARED_KIB[self.target] * 1024:
                del sources[self.target][source.name]
        cuda, files = build_kernels(sources, lambda done, total: None)
        device = self._opener(cuda[self.target], files.__getitem__)

        def seconds(key: str, tile: MatmulTile) -> float:
            table[key] = tile
            program = programs.finish("layers", self.graph, {self.target: {}})
            if any(launch.kernel not in sources[self.target] for launch in program.launches[self.target]):
                return float("inf")
            device.load(program)
            times = []
            for _ in range(9 if self.rows <= 512 else 4):
                device.launch(program.name, 0)
                device.launch(program.name, 1)  # timed behind another, as in serving
                times.append(device.wait(1))
            return statistics.median(times)

        savings = {}
        with closing(device):
            self.prepare(device, fill, plans)
            for key, options in choices.items():
                timed = {tile: seconds(key, tile) for tile in [before[key], *options]}
                finalists = sorted(timed, key=timed.__getitem__)[:4]
                timed |= {tile: (timed[tile] + seconds(key, tile)) / 2 for tile in [*finalists, before[key]]}
                best = min(finalists, key=timed.__getitem__)
                table[key] = best if timed[best] < timed[before[key]] * _GAIN else before[key]
                savings[key] = timed[before[key]] - timed[table[key]]
        return savings

    def prepare(self, device: Device, fill: Program, plans: list[Program]) -> None:
        arenas = programs.arena_sizes(self.storage, plans)
        arenas["scratch"] *= 2  # a mix of tiles may need other workspace than any of these plans
        start = 0 if self.lanes == 1 and self.width > records.MAX_WIDTH else _CONTEXT
        pages = pages_for(start + self.width)
        blocks = dict.fromkeys(arenas, 1)
        blocks |= {"pages": self.lanes * pages, "frames": FRAMES, "slots": self.lanes, "recurrent": self.lanes}
        device.allocate(arenas, blocks, list(self.storage.buffers.values()))
        for name, weight in self.weights.items():
            if weight.values:
                offset = self.storage.buffers[f"target.{name}"].offset
                device.write("weights", offset, np.array(weight.values, weight.dtype))
        for arena in arenas.keys() & {"pages", "recurrent"}:
            device.write(arena, 0, np.zeros(arenas[arena] * blocks[arena], np.uint8))
        spans = np.zeros(self.spans.shape, np.int32)
        for lane in range(self.lanes):
            spans[lane, :3] = lane, start, self.width
            text = np.random.default_rng(lane).integers(self.tokens, size=start + self.width)
            for name, values in {records.TEXT: text, records.PAGE_TABLE: lane * pages + np.arange(pages)}.items():
                device.write(
                    "slots", lane * arenas["slots"] + self.storage.buffers[name].offset, values.astype(np.int32)
                )
        device.write("weights", self.spans.offset, spans)
        device.load(fill)
        device.launch(fill.name, 0)
