"""Runs the Triton kernels in this folder on torch's tensors. Triton's own launcher would need a C compiler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from torch import Tensor

from recipec.codegen.build import Compiled, compile_all
from recipec.codegen.kernel import KernelSource

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
_STAGES = 2

_loaded: dict[KernelSource, tuple[Any, Compiled]] = {}
_wanted: list[list[KernelSource]] = []  # by each open `gathering`


def run_on(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def source_of(name: str, signature: tuple[tuple[str, str], ...], warps: int, **constants: float) -> KernelSource:
    """`name` is that of a template, and then perhaps a suffix for one of its kernels."""
    text = _TEMPLATES.get_template(f"{name.partition('_')[0]}.j2").render(constants)
    return KernelSource(name, text, signature, warps, _STAGES, contract=True)


def launch(name: str, grid: tuple[int, int, int], tensors: dict[str, Tensor], warps: int, **constants: float) -> None:
    """On torch's current stream. A kernel's first launch must not be captured."""
    assert all(own.is_contiguous() and own.data_ptr() % 16 == 0 for own in tensors.values())
    source = source_of(name, tuple((key, _POINTERS[own.dtype]) for key, own in tensors.items()), warps, **constants)
    if _wanted:
        _wanted[-1].append(source)
    else:
        _run(source, grid, list(tensors.values()))


@contextmanager
def gathering() -> Iterator[None]:
    """Its launches do nothing, and their kernels are compiled side by side when it ends."""
    sources: list[KernelSource] = []
    _wanted.append(sources)
    try:
        yield
    finally:
        _wanted.pop()
    _load([own for own in dict.fromkeys(sources) if own not in _loaded])


def _run(source: KernelSource, grid: tuple[int, int, int], tensors: Sequence[Tensor]) -> None:
    from recipec.runtime.devices.driver import checked, cu

    if source not in _loaded:
        _load([source])
    function, made = _loaded[source]
    values = np.array([own.data_ptr() for own in tensors] + [0] * made["hidden_parameters"], np.int64)
    pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.int64)
    block, stream = (made["threads"], 1, 1), torch.cuda.current_stream().cuda_stream
    checked(cu.cuCtxSetCurrent(_context()))  # autograd has threads of its own
    checked(cu.cuLaunchKernel(function, *grid, *block, made["shared_bytes"], stream, pointers.ctypes.data, 0))


def _load(sources: Sequence[KernelSource]) -> None:
    from recipec.runtime.devices.driver import checked, cu, gpu_target

    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    for source, made in zip(
        sources, compile_all([(gpu_target(), own) for own in sources], lambda *_: None), strict=True
    ):
        checked(cu.cuCtxSetCurrent(_context()))
        module = checked(cu.cuModuleLoadData(made["cubin"]))
        function = checked(cu.cuModuleGetFunction(module, source.symbol.encode()))
        checked(cu.cuFuncSetAttribute(function, limit, made["shared_bytes"]))
        _loaded[source] = function, made


@cache
def _context() -> Any:
    """torch's and the engine's."""
    from recipec.runtime.devices.driver import checked, cu, visible_gpu

    return checked(cu.cuDevicePrimaryCtxRetain(visible_gpu(0)))
