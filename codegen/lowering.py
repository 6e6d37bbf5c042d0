"""A program's ops to its launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import recipec.codegen.kernels  # noqa: F401 (registers the lowerings)
from recipec.codegen.kernel import KernelSource
from recipec.codegen.kernels.matmul.ordering import order_ahead
from recipec.codegen.site import LOWERINGS, Site, has_pdl
from recipec.schema.buffers import Arena, Buffer
from recipec.schema.program import COLLECTIVES, Launch, Op


@dataclass(frozen=True)
class Lowered:
    ops: tuple[Op, ...]  # with their workspace named
    workspace: dict[str, Buffer]
    launches: dict[str, tuple[Launch, ...]]  # by target
    kernels: dict[str, dict[str, KernelSource]]  # by target, then by name


def lower(
    ops: Sequence[Op],
    buffers: Mapping[str, Buffer],
    arenas: Mapping[Arena, int],
    targets: Sequence[str],
    renders: bool = True,
) -> Lowered:
    """Unless it `renders`, only the ops and their workspace are complete, which is much quicker."""
    ops = order_ahead(ops, buffers, targets)
    named = list(ops)
    workspace: dict[str, Buffer] = {}
    launches: dict[str, list[Launch]] = {target: [] for target in targets}
    kernels: dict[str, dict[str, KernelSource]] = {target: {} for target in targets}
    for target in targets:
        # Under PDL, a launch starts once the launch before it has itself stopped waiting. So everything older is
        # complete, and only what that one launch writes is unsafe to read early. An eager one does not hold the next
        # back, so what was unsafe for it stays so.
        in_progress: frozenset[str] | None = None
        for index, op in enumerate(ops):
            arguments = {parameter: buffers[name] for parameter, name in op.buffers.items()}
            if op.name in COLLECTIVES:
                x, out = arguments["x"], arguments["out"]
                size = x.size if op.name == "all_gather" else x.size // out.shape[0]
                launches[target].append(Launch(index, op.name, (1, 1, 1), (x.name, out.name, size), dependent=False))
                in_progress = None  # the library's kernels take no part in PDL
                continue
            site = Site(op, f"{op.name}@{index}", target, arguments, arenas, in_progress, renders)
            LOWERINGS[op.name](site)
            reserved = {parameter: buffer.name for parameter, buffer in site.workspace.items()}
            named[index] = replace(op, workspace=named[index].workspace | reserved)
            workspace |= {buffer.name: buffer for buffer in site.workspace.values()}
            for own in site.launches:
                dependent = in_progress is not None and not own.early & in_progress
                launches[target].append(Launch(index, own.kernel.name, own.grid, own.arguments, dependent))
                kernels[target][own.kernel.name] = own.kernel
                if has_pdl(target):
                    older = in_progress if in_progress and dependent and own.eager else ()
                    in_progress = frozenset([*older, *op.writes.values(), *reserved.values()]) - site.published
    return Lowered(tuple(named), workspace, {target: tuple(made) for target, made in launches.items()}, kernels)
