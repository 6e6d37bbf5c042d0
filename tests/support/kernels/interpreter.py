"""A device that runs a program's launches in Triton's interpreter."""

import contextlib
import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from recipec.codegen.build.worker import load_kernel
from recipec.runtime.devices.cpu import CpuDevice

INTERPRETED = "sm_80"  # its kernels have no PDL and no inline PTX
_SOURCES = tempfile.TemporaryDirectory()  # the interpreter reads a kernel's file when it first runs it


class InterpreterDevice(CpuDevice):
    def __init__(self, source_of, target=INTERPRETED):
        super().__init__()
        self._source_of, self._target = source_of, target

    def load(self, program, in_phases=False):
        buffers = self._buffers | {buffer.name: buffer for buffer in program.buffers}
        launches = program.launches[self._target]
        self._programs[program.name] = [functools.partial(self._launch, launch, buffers) for launch in launches]

    def _launch(self, launch, buffers):
        arguments = [self.view(buffers[a]) if isinstance(a, str) else a for a in launch.arguments]
        rounding = mock.patch.object(np, "matmul", _rounded_once)
        with np.errstate(all="ignore"), _without_idle_work(), _with_scalar_masks(), rounding:
            _interpreted(self._source_of(launch.kernel), launch.kernel)[launch.grid](*arguments)


def _rounded_once(left, right, dtype=np.float32):
    """On some processors, BLAS's float32 sums depend on an output's place in its tile. A GPU's do not."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)


@functools.cache
def _interpreted(text, name):
    from tests.support.kernels.gluon import standing_in  # it imports Triton

    return load_kernel(standing_in(text), name.partition("-")[0], Path(_SOURCES.name, f"{name}.py"))


def _with_scalar_masks():
    """Triton gives a comparison of scalars the type of its operands, which it keeps when it is broadcast."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def splat(builder, block, scalar, original=InterpreterBuilder.create_splat):
        return original(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    return mock.patch.object(InterpreterBuilder, "create_splat", splat)


@contextlib.contextmanager
def _without_idle_work():
    """Triton patches its whole language anew at each call of a device function. It also repeats all integer arithmetic
    in 64 bits, for an overflow assertion that it then drops, since `debug` is off.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with (
        mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang)),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield
