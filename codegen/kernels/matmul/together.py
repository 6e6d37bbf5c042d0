"""Runs the kernels of an op's independent parts in one launch, in which each has a range of the blocks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from recipec.codegen.kernel import KernelSource
from recipec.codegen.site import KernelLaunch, Site
from recipec.ops.matmul import pairs
from recipec.schema.buffers import Buffer

_HEAD = re.compile(r"^@triton\.jit\ndef (\w+)\((.*)\):\n(?!(?s:.*)^@triton)", re.MULTILINE)  # of the last function
_FUNCTION = re.compile(r"^def (\w+)\(", re.MULTILINE)
_MARKER_BYTES = 128  # of `threads.j2`: with another part's marker after its own, a part's memory starts that much lower
_PLACE = ("block_0", "block_1", "block_2")


def part_of(site: Site, name: str, prefix: str) -> Site:
    """A site for the op `name`, with the op's own arguments, or with those of its second matmul."""
    which = int(prefix == pairs.SIDE)
    op = replace(site.op, name=name, attributes=pairs.parted(site.op.attributes)[which])
    buffers = pairs.parted(site.buffers)[which]
    return replace(site, op=op, label=f"{site.label}.{prefix}{name}", buffers=buffers, workspace={}, launches=[])


def launch_together(site: Site, parts: Sequence[Site]) -> None:
    """A part gets launches of its own if it needs several, or other warps or another loop than the first part."""
    for index, part in enumerate(parts):
        site.workspace |= {f"{name}_{index}": buffer for name, buffer in part.workspace.items()}
    if not site.renders:
        return
    *before, first = parts[0].launches
    joined, after = [first], list[KernelLaunch]()
    for part in parts[1:]:
        kernel = part.launches[0].kernel
        # Triton's shared memory and a kernel's own would add up.
        stages_alike = "weight" not in part or bool(kernel.own_shared_bytes) == bool(first.kernel.own_shared_bytes)
        fits = len(part.launches) == 1 and stages_alike and _options(kernel) == _options(first.kernel)
        (joined if fits else after).extend(part.launches)
    site.launches += before
    if len(joined) > 1:
        _launch_joined(site, joined, {buffer.name: buffer for part in parts for buffer in part.buffers.values()})
    else:
        site.launches.append(first)
    site.launches += after


def _options(kernel: KernelSource) -> tuple[object, ...]:
    return kernel.language, kernel.warps, kernel.contract, kernel.wgmma, kernel.registers


def _launch_joined(site: Site, launches: Sequence[KernelLaunch], buffers: Mapping[str, Buffer]) -> None:
    signature: list[tuple[str, str]] = []
    calls, blocks = "", 0
    for index, launch in enumerate(launches):
        own, (x, y, z) = [(f"{name}_{index}", kind) for name, kind in launch.kernel.signature], launch.grid
        block = f"(block - {blocks})"
        place = f"{block} % {x}, {block} // {x} % {y}, {block} // {x * y}"
        signature, blocks = signature + own, blocks + x * y * z
        branch = "else" if index == len(launches) - 1 else f"{'elif' if index else 'if'} block < {blocks}"
        calls += f"    {branch}:\n        part_{index}({', '.join(dict(own))}, {place})\n"
    whole = f"@triton.jit\ndef {site.op.name}({', '.join(dict(signature))}):\n    block = tl.program_id(0)\n{calls}"
    own_bytes = max(launch.kernel.own_shared_bytes for launch in launches)
    kernel = replace(
        launches[0].kernel,
        symbol=site.op.name,
        text="\n\n".join([*(_as_function(launch, index) for index, launch in enumerate(launches)), whole]),
        signature=tuple(signature),
        stages=max(launch.kernel.stages for launch in launches),
        own_shared_bytes=own_bytes and own_bytes + _MARKER_BYTES * (len(launches) - 1),
    )
    arguments = [buffers[str(argument)] for launch in launches for argument in launch.arguments]
    site.launch_rendered(kernel, [blocks], arguments, {name for launch in launches for name in launch.early})


def _as_function(launch: KernelLaunch, index: int) -> str:
    """A kernel as the device function `part_INDEX`, which is told its block's place in its own grid."""
    text = _HEAD.sub(rf"@triton.jit\ndef part_{index}(\2, {', '.join(_PLACE)}):\n", launch.kernel.text)
    for helper in _FUNCTION.findall(text)[:-1]:  # two parts may each have one of this name
        text = re.sub(rf"(?<![\w.]){helper}\(", f"{helper}_{index}(", text)
    for axis, name in enumerate(_PLACE):
        text = text.replace(f"tl.program_id({axis})", name).replace(f"tl.num_programs({axis})", str(launch.grid[axis]))
    return text
