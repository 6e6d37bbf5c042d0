"""Runs one op as its torch function and as its kernels, from the same memory, and compares all memory afterwards."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from recipec.codegen.build import build_kernels
from recipec.compiler.ir.graph import Graph, Storage
from recipec.compiler.passes.programs import arena_sizes, finish
from recipec.runtime.devices import local_target
from recipec.runtime.devices.cpu import CpuDevice
from recipec.schema.buffers import FRAMES, INDEXED_ARENAS
from tests.support import EMULATED
from tests.support.kernels.interpreter import INTERPRETED, InterpreterDevice

if find_spec("triton"):
    from tests.support.kernels.emulation import EmulatedDevice

# (where, dtype). The interpreter's bfloat16 arithmetic is wrong, so that is checked on a GPU alone.
BACKENDS = [
    pytest.param(("interpreter", "float32"), id="interpreter"),
    pytest.param(("gpu", "float32"), id="gpu-float32", marks=pytest.mark.gpu),
    pytest.param(("gpu", "bfloat16"), id="gpu-bfloat16", marks=pytest.mark.gpu),
]
# For kernels that have no float32 form.
BFLOAT16_BACKENDS = [pytest.param(("emulated", "bfloat16"), id="emulated"), BACKENDS[-1]]
_EMULATED = EMULATED or "sm_90"

TORCH = ("cpu", "float32")  # the backend of a case that runs no kernel

# Per element, as a share of its own size plus the buffer's typical size; then over the whole buffer, as relative L2.
# In bfloat16 a value may round the other way (2**-7), and a fused norm rounds that value once more.
TOLERANCES = {"float32": (5e-5, 1e-5), "bfloat16": (2**-6, 2**-8)}


def interpreting_device(where, source_of):
    return InterpreterDevice(source_of) if where == "interpreter" else EmulatedDevice(source_of, _EMULATED)


class Lockstep:
    """A reference device, a device that runs kernels, and a spare on which to look at the latter's memory."""

    def __init__(self, kernels, arenas, blocks, buffers):
        self.reference, self.kernels, self._copy = CpuDevice(), kernels, CpuDevice()
        blocks = blocks | {"frames": FRAMES}
        self._sizes = {arena: size * blocks[arena] for arena, size in arenas.items()}
        self._buffers = {buffer.name: buffer for buffer in buffers}
        self._loaded, self._watched, self._weights_changed = set(), [], True
        for device in (self.reference, self.kernels, self._copy):
            device.allocate(arenas, blocks, buffers)
        for arena in arenas:
            self.reference.poison(arena)

    def run(self, program, index, check=True):
        op, buffers = program.ops[index], self._buffers | {buffer.name: buffer for buffer in program.buffers}
        launches = {target: tuple(c for c in made if c.op == index) for target, made in program.launches.items()}
        single = replace(program, name=f"{program.name}/{index}", ops=(op,), launches=launches)
        for device in (self.reference, self.kernels) if check else (self.reference,):
            if (device, single.name) not in self._loaded:
                device.load(single)
                self._loaded.add((device, single.name))
        if check:
            # Weights are large, so they are moved and compared only when they may have changed.
            writes_weights = any(buffers[name].arena == "weights" for name in op.writes.values())
            self._watched = [
                arena for arena in self._sizes if arena != "weights" or self._weights_changed or writes_weights
            ]
            self._weights_changed = writes_weights
            self._transfer(self.reference, self.kernels)
            self.kernels.launch(single.name, 0)
            self.kernels.wait(0)
            self._transfer(self.kernels, self._copy)
        self.reference.launch(single.name, 0)
        if check:
            self._compare(op, buffers)

    def run_kernels(self, program):
        """Runs every launch from the reference's memory, and returns a function from a buffer to its values."""
        self._watched = list(self._sizes)
        self.kernels.load(program)
        self._transfer(self.reference, self.kernels)
        self.kernels.launch(program.name, 0)
        self.kernels.wait(0)
        self._transfer(self.kernels, self._copy)
        return _lasting(self._copy)

    def _transfer(self, source, destination):
        for arena in self._watched:
            destination.write(arena, 0, source.memory(arena, 0, self._sizes[arena]))

    def _compare(self, op, buffers):
        rounds = any(buffers[name].dtype == "bfloat16" for name in op.writes.values())
        for parameter, name in (op.writes | op.workspace).items():
            actual, expected = self._copy.view(buffers[name]), self.reference.view(buffers[name])
            if op.name in ("rope_store", "rope_attention") and actual.dtype == torch.uint8:
                _assert_same_codes(actual, expected, name)
            elif parameter in op.writes:
                assert_agree(actual, expected, "bfloat16" if rounds else "float32", f"{op.name}: {name}")
            actual.view(torch.uint8).copy_(expected.view(torch.uint8))
        for arena in self._watched:
            same = np.array_equal(self._copy._bytes(arena), self.reference._bytes(arena))
            assert same, f"{op.name} wrote outside its buffers, in {arena}"


def _lasting(device):
    def view(buffer):
        assert buffer.arena != "scratch", f"{buffer.name} has no place until it is planned; `keep` it"
        return device.view(buffer)

    return view


def _assert_same_codes(actual, expected, label):
    """One FP8 code in many thousands comes from a float32 whose last bit decides which way it rounds."""
    apart = (actual.int() - expected.int())[actual != expected]
    assert len(apart) <= 2 + expected.numel() // 100_000 and (apart.abs() == 1).all(), f"{label}: {apart}"


def assert_agree(actual, expected, dtype, label):
    if not expected.is_floating_point():
        assert torch.equal(actual, expected), f"{label}\n{actual[actual != expected]}\n{expected[actual != expected]}"
        return
    actual, expected = actual.double(), expected.double()
    ordinary = expected.abs() < 1e38  # not poison, a banned token or the lowest cut
    torch.testing.assert_close(
        actual[~ordinary], expected[~ordinary], rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{label}: {m}"
    )
    actual, expected = actual[ordinary], expected[ordinary]
    if len(expected):
        each, whole = TOLERANCES[dtype]
        typical = float(expected.square().mean().sqrt())
        torch.testing.assert_close(actual, expected, rtol=each, atol=each * typical, msg=lambda m: f"{label}: {m}")
        assert (actual - expected).norm() <= whole * expected.norm(), label


class Case:
    """A hand-made graph with given inputs. Everything else starts as poison."""

    def __init__(self, backend, seed=0):
        self.where, self.dtype = backend
        self.graph = Graph(Storage(), self.dtype)
        self.graph.storage.declare("frame", "input", "frames", "int32", (1,))
        self.generator = torch.Generator().manual_seed(seed)
        self._given = {}
        self._blocks = {}

    def given(self, name, values, arena="weights", dtype=None):
        """In `pages` and `slots`, the first dimension of `values` counts blocks."""
        values = torch.as_tensor(values)
        shape = values.shape
        if arena in INDEXED_ARENAS:
            self._blocks[arena], *shape = shape
        dtype = dtype or (self.dtype if values.is_floating_point() else "int32")
        buffer = self.graph.storage.declare(name, "state", arena, dtype, shape)
        self._given[buffer] = values
        return buffer

    def noise(self, *shape, scale=1.0):
        return torch.randn(shape, generator=self.generator) * scale

    def write_inputs(self, device):
        for buffer, values in self._given.items():
            device.view(buffer).copy_(values)

    def run_torch(self):
        """As `check`, but it runs only the torch functions."""
        storage, program, device = self.graph.storage, finish("case", self.graph, {}), CpuDevice()
        arenas = arena_sizes(storage, [program])
        device.allocate(arenas, dict.fromkeys(arenas, 1) | self._blocks, list(storage.buffers.values()))
        for arena in arenas:
            device.poison(arena)
        self.write_inputs(device)
        device.load(program)
        device.launch(program.name, 0)
        return _lasting(device)

    def check(self, kernels_only=False):
        """Checks every op, and returns a function from a buffer to the reference's final values, or the kernels'."""
        target = {"interpreter": INTERPRETED, "emulated": _EMULATED}.get(self.where) or EMULATED or local_target()
        sources = {target: {}}
        program = finish("case", self.graph, sources)
        if self.where != "gpu" or EMULATED:
            kernels = interpreting_device(self.where, lambda name: sources[target][name].text)
        else:
            from recipec.runtime.devices.cuda import CudaDevice

            cuda, files = build_kernels(sources, lambda done, total: None)
            kernels = CudaDevice(cuda[target], files.__getitem__)
        arenas = arena_sizes(self.graph.storage, [program])
        blocks = dict.fromkeys(arenas, 1) | self._blocks
        try:
            lockstep = Lockstep(kernels, arenas, blocks, list(self.graph.storage.buffers.values()))
            self.write_inputs(lockstep.reference)
            if kernels_only:
                return lockstep.run_kernels(program)
            for index in range(len(program.ops)):
                lockstep.run(program, index)
        finally:
            kernels.close()
        return _lasting(lockstep.reference)


def needs_gpu(case, large):
    if large and case.where != "gpu":
        pytest.skip("too large for the interpreter")
