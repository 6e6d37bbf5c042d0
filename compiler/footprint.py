"""A bundle's arena sizes, from only the graphs that decide them."""

from collections.abc import Sequence

from recipec.codegen.workspace import with_workspace
from recipec.compiler.arena import plan_scratch
from recipec.compiler.held_weights import Held
from recipec.compiler.programs import arena_sizes, trace_some
from recipec.compiler.spec import Spec
from recipec.schema.buffers import Arena
from recipec.schema.manifest import Entry
from recipec.schema.program import Program
from recipec.schema.targets import CPU


def arenas_of(spec: Spec, models: Sequence[Held]) -> dict[Arena, int]:
    storage, graphs = trace_some(spec, models, _largest(spec.catalog))
    targets, programs = [target for target in spec.targets if target != CPU], []
    for entry, graph in graphs.items():
        ops, workspace = with_workspace(graph.ops, storage.buffers | graph.buffers, storage.sizes, targets)
        programs.append(Program(entry.name, plan_scratch(ops, graph.buffers | workspace), ()))
    return arena_sizes(storage, programs)


def _largest(catalog: Sequence[Entry]) -> list[Entry]:
    """Of each kind that may need the most scratch, the graph with the most rows. A drafter's upkeep only adds."""
    groups = (("prefill", "mixed"), ("scored_prefill",), ("decode", "speculative"), ("vision",))
    grouped = ([entry for entry in catalog if entry.kind in kinds] for kinds in groups)
    return [max(entries, key=lambda entry: (_rows(entry), entry.speculation)) for entries in grouped if entries]


def _rows(entry: Entry) -> tuple[int, int]:
    """The target's, then the drafter's."""
    return entry.target_rows, entry.cells - entry.lanes
