"""From a spec to every program of its catalog, with their memory and their kernels."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from recipec import ops
from recipec.codegen.build import build_kernels
from recipec.codegen.kernel import KernelSource
from recipec.codegen.lowering import lower
from recipec.compiler import fusion, round
from recipec.compiler.arena import plan_scratch
from recipec.compiler.drafters.base import Drafter
from recipec.compiler.drafters.copy import CopyDrafter
from recipec.compiler.drafters.draft_model import ModelDrafter
from recipec.compiler.graph import Graph, Storage
from recipec.compiler.models import open_model
from recipec.compiler.network import Network
from recipec.compiler.spec import Spec
from recipec.compiler.weight_table import Weight
from recipec.schema.arena_check import arena_faults
from recipec.schema.buffers import Arena, Buffer, aligned
from recipec.schema.errors import RecipeError
from recipec.schema.manifest import CudaTarget, Entry
from recipec.schema.program import Program
from recipec.schema.targets import CPU

Sources = dict[str, dict[str, KernelSource]]  # by target, then by kernel name


@dataclass(frozen=True)
class Built:
    buffers: tuple[Buffer, ...]  # those that all programs share
    arenas: dict[Arena, int]
    programs: dict[Entry, Program]
    cuda: dict[str, CudaTarget]
    files: dict[str, bytes]  # kernel sources and cubins, by their path in the bundle


def build_programs(spec: Spec, on_kernel: Callable[[int, int], None]) -> Built:
    storage, graphs = trace(spec)
    sources: Sources = {target: {} for target in spec.targets if target != CPU}
    programs = {entry: finish(entry.name, graph, sources) for entry, graph in graphs.items()}
    cuda, files = build_kernels(sources, on_kernel)
    return Built(tuple(storage.buffers.values()), arena_sizes(storage, list(programs.values())), programs, cuda, files)


def trace(spec: Spec) -> tuple[Storage, dict[Entry, Graph]]:
    """Every program as fused ops. State is declared on first use, so a block's size is known only after all."""
    storage = Storage()
    round.declare_requests(storage, spec.vocabulary, spec.context, spec.catalog)
    networks, random_weights = {}, {}
    for model_spec in filter(None, (spec.target, spec.drafter)):
        model = open_model(model_spec)
        networks[model.role] = Network(model)
        for name, weight in model.weights.items():
            buffer = storage.declare(
                f"{model.role}.{name}", "weight", "weights", weight.dtype or spec.dtype, weight.shape
            )
            if model_spec.random_weights and weight.values is None:
                random_weights[buffer] = weight
    drafter: Drafter = ModelDrafter(networks["drafter"]) if spec.drafter_kind == "draft_model" else CopyDrafter()

    graphs = {entry: Graph(storage, spec.dtype) for entry in spec.catalog}
    for entry, graph in graphs.items():
        target, upkeep = networks["target"], drafter if entry.speculation else None
        match entry.kind:
            case "fill":
                _fill(graph, random_weights)
            case "init":
                round.init(graph)
            case "prefill" | "scored_prefill" | "mixed":
                round.prefill(graph, target, upkeep, entry)
            case "decode" | "speculative":
                round.decode(graph, target, upkeep, entry, spec.verifier)
            case "resume":
                round.resume(graph, target, upkeep)
            case "snapshot":
                round.snapshot(graph)
            case "restore":
                round.restore(graph)
        fusion.drop_unused(graph)
        fusion.fuse(graph)
    return storage, graphs


def finish(name: str, graph: Graph, sources: Sources) -> Program:
    """Lowers a graph for each target of `sources`, to which it adds the kernels, and plans its scratch."""
    lowered = lower(graph.ops, graph.storage.buffers | graph.buffers, graph.storage.sizes, list(sources))
    for target, kernels in lowered.kernels.items():
        sources[target] |= kernels
    program = Program(name, plan_scratch(lowered.ops, graph.buffers | lowered.workspace), lowered.ops, lowered.launches)
    if faults := arena_faults(program):
        raise AssertionError(f"the compiler planned {name} wrongly: {faults[0]}")
    return program


def arena_sizes(storage: Storage, programs: Sequence[Program]) -> dict[Arena, int]:
    sizes = dict(storage.sizes)
    for program in programs:
        for buffer in program.buffers:
            sizes[buffer.arena] = max(sizes.get(buffer.arena, 0), aligned(buffer.end))
    return sizes


def _fill(graph: Graph, weights: Mapping[Buffer, Weight]) -> None:
    for buffer, weight in weights.items():
        if math.prod(buffer.shape) >= 2**31:
            raise RecipeError(f"{buffer.name} has 2**31 elements or more, which is too many for random weights")
        seed = zlib.crc32(buffer.name.encode()) >> 1  # an int32
        graph.emit(ops.layers.fill, out=buffer, seed=seed, mean=weight.random_mean, deviation=weight.random_deviation)
