"""From a spec to every program of its catalog, with their memory and their kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from recipec.codegen.build import build_kernels
from recipec.codegen.kernel import KernelSource
from recipec.codegen.lowering import lower
from recipec.compiler.drafters.registry import build_drafter
from recipec.compiler.drafters.shown_taps import ShownTaps
from recipec.compiler.ir.graph import Graph, Matrix, Storage
from recipec.compiler.ir.spec import ModelSpec, Spec
from recipec.compiler.ir.weight_table import Weight
from recipec.compiler.layers.kv_cache import declare_rings
from recipec.compiler.layers.vision import declare_images
from recipec.compiler.passes import fusion, random_weights, round
from recipec.compiler.passes.arena import plan_scratch
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.compiler.passes.held_weights import Held, held
from recipec.compiler.resolve import Resolved
from recipec.compiler.weights.formats.segments import Segment, Segments
from recipec.schema.arena_check import arena_faults
from recipec.schema.buffers import ALIGNMENT, Arena, Buffer, DType, aligned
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


def build_programs(resolved: Resolved, stored: Mapping[str, Segments], on_kernel: Callable[[int, int], None]) -> Built:
    storage, graphs = trace_all(resolved, stored)
    sources: Sources = {target: {} for target in resolved.spec.targets if target != CPU}
    programs = {entry: finish(entry.name, graph, sources) for entry, graph in graphs.items()}
    cuda, files = build_kernels(sources, on_kernel)
    return Built(tuple(storage.buffers.values()), arena_sizes(storage, list(programs.values())), programs, cuda, files)


def trace_all(resolved: Resolved, stored: Mapping[str, Segments] | None = None) -> tuple[Storage, dict[Entry, Graph]]:
    """Returns every program as fused ops. `stored` has the segments of each role whose checkpoint has been read."""
    models = [held(own.spec, own.model, (stored or {}).get(own.spec.role)) for own in resolved.models]
    return trace_some(resolved.spec, models, resolved.spec.catalog)


def trace_some(spec: Spec, models: Sequence[Held], entries: Sequence[Entry]) -> tuple[Storage, dict[Entry, Graph]]:
    """State is declared on first use, so a block's size is known only after all."""
    storage = Storage(fp8_cache=spec.target.fp8_cache)
    round.declare_requests(storage, spec.vocabulary, spec.context, spec.catalog)
    if tower := (config := models[0].model.config).tower:
        declare_images(storage, tower, config.hidden, spec.dtype, spec.context, spec.catalog)
    noisy: dict[Matrix, Weight] = {}
    for model_spec, own in zip(filter(None, (spec.target, spec.drafter)), models, strict=True):
        matrices = _declare_weights(storage, model_spec, own.segments, spec.dtype)
        if model_spec.random_weights:
            noisy |= {matrix: weight for matrix, weight in matrices.items() if weight.values is None}
    target, drafts = models[0].model, any(entry.speculation for entry in entries)
    drafter = build_drafter(target, models[1].model if spec.drafter else None, spec) if drafts else None
    for own in models if drafter else models[:1]:
        shapes = own.model.window_layers.items()
        rings = {
            scope: (shape.window, shape.kv_heads, shape.head_size)
            for scope, shape in shapes
            if shape.window and shape.window in spec.ring_windows
        }
        declare_rings(storage, own.model.role, rings, spec.dtype)

    graphs = {entry: Graph(storage, spec.dtype, spec.target.ranks) for entry in entries}
    shown = ShownTaps(target, spec.shown_taps) if spec.shown_taps else None
    for entry, graph in graphs.items():
        upkeep = drafter if entry.speculation else shown
        match entry.kind:
            case "fill":
                random_weights.fill(graph, noisy)
            case "init":
                round.init(graph)
            case "prefill" | "scored_prefill" | "mixed":
                round.prefill(graph, target, upkeep, entry, spec.fp8_prefill)
            case "decode" | "speculative":
                round.decode(graph, target, upkeep, entry, spec.verifier)
            case "resume":
                round.resume(graph, target, upkeep)
            case "vision":
                target.encode_image(graph, entry.width)
            case "snapshot":
                round.snapshot(graph)
            case "restore":
                round.restore(graph)
        fusion.drop_unused(graph)
        fusion.fuse(graph)
        fuse_attention(graph)
    storage.sizes.setdefault("pages", ALIGNMENT)  # the engine counts pages even where every layer has a ring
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


def _declare_weights(storage: Storage, model: ModelSpec, segments: Segments, dtype: DType) -> dict[Matrix, Weight]:
    def declare(segment: Segment) -> Matrix:
        arena: Arena = "host" if segment.weight.on_host or (segment.weight.lookup and model.host_tables) else "weights"
        buffers = {
            operand: storage.declare(f"{model.role}.{array.name}", "weight", arena, array.dtype, array.shape)
            for operand, array in segment.arrays(dtype).items()
        }
        return Matrix(
            buffers["weight"], segment.held_as, buffers.get("scales"), buffers.get("factors"), buffers.get("order")
        )

    declared: dict[Matrix, Weight] = {}
    for name, own in segments.items():
        matrices = {declare(segment): segment.weight for segment in own}
        if any(segment.layout != "plain" for segment in own):
            storage.quantized[f"{model.role}.{name}"] = tuple(matrices)
        declared |= matrices
    return declared
