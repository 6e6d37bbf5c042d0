"""A device that runs a program's launches in Triton's interpreter."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from recipec.codegen.worker import load_kernel
from recipec.runtime.devices.cpu import CpuDevice

INTERPRETED = "sm_80"  # its kernels have no dependent launch and no inline PTX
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
        with np.errstate(all="ignore"):
            _interpreted(self._source_of(launch.kernel), launch.kernel)[launch.grid](*arguments)


@functools.cache
def _interpreted(text, name):
    return load_kernel(text, name.partition("-")[0], Path(_SOURCES.name, f"{name}.py"))
