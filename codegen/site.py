"""What a lowering sees of one op on one target, and how it answers."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from recipec.codegen.kernel import Constant, Constants, KernelSource, render
from recipec.ops.registry import OPS, OpFunction
from recipec.schema.buffers import INDEXED_ARENAS, ITEM_BYTES, Arena, Buffer, DType
from recipec.schema.program import Op
from recipec.schema.targets import capability

_POINTER_TYPES: dict[DType, str] = {
    "float32": "*fp32",
    "bfloat16": "*bf16",
    "int32": "*i32",
    "int64": "*i64",
    "uint8": "*u8",
}

Scalar = tuple[Literal["i32", "i64"], int]  # the parameter's type, and a value that fits an int32


def has_pdl(target: str) -> bool:
    return capability(target) >= 90


@dataclass(frozen=True)
class KernelLaunch:
    kernel: KernelSource
    grid: tuple[int, int, int]
    arguments: tuple[str | int, ...]
    early: frozenset[str]  # buffers that it reads before it waits for the launch before it
    eager: bool = False  # the next launch may start before this one has stopped waiting


@dataclass
class Site:
    op: Op
    label: str  # unique among the program's ops
    target: str
    buffers: dict[str, Buffer]  # by the op's parameter
    arenas: Mapping[Arena, int]
    in_progress: frozenset[str] | None = None  # what earlier launches may still be writing, if this op may overlap them
    renders: bool = True  # or else only its workspace is wanted
    workspace: dict[str, Buffer] = field(default_factory=dict)
    launches: list[KernelLaunch] = field(default_factory=list)
    published: set[str] = field(default_factory=set)  # buffers that it writes, and fences, before the next may start

    def __getitem__(self, parameter: str) -> tuple[int, ...]:
        """An argument's shape."""
        return self.buffers[parameter].shape

    def __contains__(self, parameter: str) -> bool:
        return parameter in self.buffers

    def given(self, *parameters: str) -> list[str]:
        """Those of these optional arguments that the op has."""
        return [name for name in parameters if name in self]

    def attribute(self, name: str) -> Constant:
        """One that the op leaves out has the default of its torch function, if there is any."""
        return self.op.attributes.get(name, OPS[self.op.name].defaults.get(name))

    def integers(self, *attributes: str) -> dict[str, int]:
        return {name: int(self.op.attributes[name]) for name in attributes}

    def is_settled(self, parameter: str) -> bool:
        """Whether the op's first launch can read this argument while those before it run."""
        unsafe = self.in_progress
        return not self.launches and unsafe is not None and self.buffers[parameter].name not in unsafe

    def reserve(self, parameter: str, shape: Sequence[int], dtype: DType) -> None:
        """Asks for workspace, which the kernels get as one more argument. Its shape must suit every target."""
        buffer = Buffer(f"{self.label}.{parameter}", "scratch", "scratch", dtype, tuple(shape))
        self.buffers[parameter] = self.workspace[parameter] = buffer

    def launch(
        self,
        template: str,
        grid: Sequence[int],
        *shared: Constants,
        warps: int = 4,
        stages: int = 1,
        contract: bool = True,
        registers: int | None = None,
        wgmma: bool = True,
        spread: bool = False,
        alone: bool = False,
        eager: bool = False,
        early: Sequence[str] = (),
        attributes: Sequence[str] = (),
        scalars: Mapping[str, int] | None = None,
        **constants: Constant,
    ) -> None:
        """The kernel's parameters are the op's buffers under their own names, then the int32 `scalars`.

        The template also gets the named `attributes` of the op, and the `shared` constants that its macros need.
        For an argument in pages or in recurrent state it gets `NAME_stride`, the elements from one block of the arena
        to the next. All state in a slot is 32-bit, and has one `slot_stride`.
        """
        if not self.renders:
            return
        scalars, eager = scalars or {}, eager and has_pdl(self.target)
        constants = {name: value for group in shared for name, value in group.items()} | constants
        constants |= {name: self.attribute(name) for name in attributes}
        signature = [(name, _POINTER_TYPES[buffer.dtype]) for name, buffer in self.buffers.items()]
        for name, buffer in self.buffers.items():
            if buffer.arena in INDEXED_ARENAS:
                stride = self.arenas[buffer.arena] // ITEM_BYTES[buffer.dtype]
                constants["slot_stride" if buffer.arena == "slots" else f"{name}_stride"] = stride
        constants |= {"pdl": has_pdl(self.target), "eager": eager}
        signature += [(name, "i32") for name in scalars]
        kernel = render(template, tuple(signature), warps, stages, contract, "triton", **constants)
        if registers or not wgmma or spread or alone:
            kernel = replace(kernel, registers=registers, wgmma=wgmma, spread=spread, alone=alone)
        arguments: list[str | int] = [*(buffer.name for buffer in self.buffers.values()), *scalars.values()]
        self._add(kernel, grid, arguments, early, eager)

    def launch_cuda(
        self,
        template: str,
        grid: Sequence[int],
        arguments: Mapping[str, Buffer | Scalar],
        *,
        warps: int,
        **constants: Constant,
    ) -> None:
        """A library's kernel, which the template instantiates and is named after, with `arguments` in its own order.

        It never waits, so all its reads are early. The launch before it must write one of them, or the two overlap.
        """
        if not self.renders:
            return
        typed: dict[str, tuple[str, str | int]] = {
            name: (_POINTER_TYPES[value.dtype], value.name) if isinstance(value, Buffer) else value
            for name, value in arguments.items()
        }
        signature = tuple((name, kind) for name, (kind, _) in typed.items())
        kernel = render(template, signature, warps, 1, True, "cuda", block_threads=32 * warps, **constants)
        self._add(kernel, grid, [value for _, value in typed.values()], list(self.buffers))

    def launch_rendered(
        self, kernel: KernelSource, grid: Sequence[int], arguments: Sequence[Buffer], early: Container[str]
    ) -> None:
        """A kernel whose parameters are not the op's. `early` holds the names of buffers."""
        given = dict(zip(dict(kernel.signature), arguments, strict=True))
        parameters = [name for name, buffer in given.items() if buffer.name in early]
        replace(self, buffers=given)._add(kernel, grid, [buffer.name for buffer in arguments], parameters)

    def _add(
        self,
        kernel: KernelSource,
        grid: Sequence[int],
        arguments: Sequence[str | int],
        early: Sequence[str],
        eager: bool = False,
    ) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        early_buffers = frozenset(self.buffers[name].name for name in early)
        self.launches.append(KernelLaunch(kernel, (x, y, z), tuple(arguments), early_buffers, eager))


Lowering = Callable[[Site], None]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*functions: OpFunction) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys((function.__name__ for function in functions), lowering))
        return lowering

    return register


def blocks(size: int, block: int) -> int:
    return -(-size // block)
