"""Runs the very kernels that a GPU gets, with their tiles, bfloat16 and PTX, in a mended interpreter.

It also refuses what a GPU might let pass: an access outside the launch's buffers, a use of a masked load with no
`other`, and a breach of the PDL wait's rules. It knows nothing of layouts, warps, races or the order of a dot's sums.
"""

import functools
import re
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from recipec.codegen.site import Site
from recipec.schema.buffers import INDEXED_ARENAS
from tests.support.kernels import ptx, warpgroups
from tests.support.kernels.interpreter import InterpreterDevice
from tests.support.kernels.threads import Block

_EARLY = {}  # by kernel: the parameters that its lowering says it reads before the PDL wait
_SOURCES = {}
_HOST_WRITTEN = {"report_logprobs": {"request"}}  # it reads early a field that no kernel writes
_PDL_WAIT = "gdc_wait()"
_PDL_LEAVE = "return  # without waiting"
_NIBBLES = re.compile(
    r"{ \.reg \.b32 c, p; shr\.u32 c, \$1, (\d); and\.b32 c, c, 0x(\w{4})\2; mov\.b32 p, 0x(\w{4})\3; "
    r"fma\.rn\.bf16x2 \$0, c, p, \$2; }"
)
_IMPORT = "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait"


def _noting_early(call):
    def noting(site, kernel, grid, arguments, early, *more):
        _EARLY[kernel.name], _SOURCES[kernel.name] = set(early), kernel
        call(site, kernel, grid, arguments, early, *more)

    return noting


Site._add = _noting_early(Site._add)


def _mended(text):
    text = text.replace(_PDL_LEAVE, "return tl.pdl_leave()")
    return text.replace(_IMPORT, "").replace(_PDL_WAIT, "tl.pdl_wait()").replace("gdc_launch_dependents()", "pass")


class EmulatedDevice(InterpreterDevice):
    def __init__(self, source_of, target):
        super().__init__(lambda name: _mended(source_of(name)), target)
        self._original = source_of

    def _launch(self, launch, buffers):
        text = self._original(launch.kernel)
        parameters = text.partition(f"def {launch.kernel.partition('-')[0]}(")[2].partition(")")[0].split(", ")
        extents = {
            parameter: self._extent(buffers[argument])
            for parameter, argument in zip(parameters, launch.arguments, strict=True)
            if isinstance(argument, str)
        }
        guard = _Guard(launch.kernel, extents, uses_pdl=_PDL_WAIT in text)
        methods = {name: getattr(guard, name) for name in ("set_grid_idx", "create_masked_load", "create_masked_store")}
        with ExitStack() as patches:
            for name, method in (methods | _BFLOAT16).items():
                mended = functools.partialmethod(_call_with_original, method, getattr(InterpreterBuilder, name))
                patches.enter_context(mock.patch.object(InterpreterBuilder, name, mended))
            patches.enter_context(mock.patch.object(tl, "pdl_wait", guard.pdl_wait, create=True))
            patches.enter_context(mock.patch.object(tl, "pdl_leave", guard.pdl_leave, create=True))
            patches.enter_context(mock.patch.object(tl, "inline_asm_elementwise", guard.inline_asm))
            patches.enter_context(mock.patch.object(InterpreterBuilder, "create_barrier", guard.barrier))
            super()._launch(launch, buffers)
        guard.end_block()
        assert guard.has_waited, f"no block of {launch.kernel} waits for the launch before it"

    def _extent(self, buffer):
        """Its address, its size, and the size and number of its arena's blocks."""
        blocks, stride = self._blocks[buffer.arena].shape
        return self.view(buffer).data_ptr(), buffer.size, stride, blocks if buffer.arena in INDEXED_ARENAS else 1


def _call_with_original(builder, method, original, *arguments):
    return method(functools.partial(original, builder), *arguments)


class _Guard:
    def __init__(self, kernel, extents, uses_pdl):
        self._kernel, self._extents, self._uses_pdl, self._waiting = kernel, extents, uses_pdl, False
        self._block = None
        self._early = _EARLY[kernel] | _HOST_WRITTEN.get(kernel.partition("-")[0], set())
        self.has_waited = not uses_pdl

    def set_grid_idx(self, original, *index):
        self.end_block()
        self._waiting = self._uses_pdl
        if "x_map" in dict((source := _SOURCES[self._kernel]).signature):
            self._block = warpgroups.Block(32 * source.warps, source.own_shared_bytes, self._check_read)
        elif source.own_shared_bytes:
            self._block = Block(32 * source.warps, source.own_shared_bytes)
        original(*index)

    def inline_asm(self, text, constraints, arguments, *options, **named):
        result = self._block.run(text, arguments) if self._block else NotImplemented
        return _inline_asm(text, constraints, arguments, *options, **named) if result is NotImplemented else result

    def barrier(self):
        if self._block:
            self._block.barrier()

    def _check_read(self, addresses):
        assert not self._waiting, f"{self._kernel} copies before the PDL wait"
        self._owners(TensorHandle(addresses, tl.int64), TensorHandle(np.array([True]), tl.int1))

    def pdl_wait(self):
        self._waiting, self.has_waited = False, True

    def pdl_leave(self):
        self._waiting = False

    def end_block(self):
        assert not self._waiting, f"{self._kernel} returns before the PDL wait"
        if self._block:
            self._block.end()

    def create_masked_load(self, original, pointers, mask, other, *options):
        owners = self._owners(pointers, mask)
        early = owners is None or not self._waiting or owners & self._early
        assert early, f"{self._kernel} reads {owners} before the PDL wait, and its lowering does not say so"
        loaded = original(pointers, mask, other, *options)
        if other is None and loaded.data.size > 1:  # undefined on a GPU; the interpreter drops a scalar 0
            loaded.data.view(f"i{loaded.data.itemsize}")[~np.broadcast_to(mask.data, loaded.data.shape)] = -1
        return loaded

    def create_masked_store(self, original, pointers, value, mask, *options):
        assert self._owners(pointers, mask) is None or not self._waiting, f"{self._kernel} stores before the PDL wait"
        return original(pointers, value, mask, *options)

    def _owners(self, pointers, mask):
        """The parameters that hold the first and the last address, or else all between them. None: no address."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return None
        if owners := {name for name, held in self._holds([addresses.min(), addresses.max()]).items() if held.all()}:
            return owners
        holds = self._holds(addresses)
        assert np.any([*holds.values()], axis=0).all(), f"{self._kernel} reaches outside its buffers"
        return {name for name, held in holds.items() if held.any()}

    def _holds(self, addresses):
        addresses = np.array(addresses, np.int64)
        return {
            name: (start <= addresses) & (addresses < start + stride * blocks) & ((addresses - start) % stride < size)
            for name, (start, size, stride, blocks) in self._extents.items()
        }


def _widened(handle):
    if handle.dtype == tl.float8e4nv:
        return TensorHandle(torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy(), tl.float32)
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle):
    """To the nearest, and ties to even."""
    values = np.ascontiguousarray(handle.data, np.float32)
    bits = values.view(np.uint32)
    rounded = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _cast(original, source, destination):
    return _narrowed(_widened(source)) if destination.scalar == tl.bfloat16 else original(_widened(source), destination)


def _cast_float(original, source, destination, rounding):
    if destination.scalar == tl.float8e4nv:
        codes = torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
        return TensorHandle(np.where(np.isnan(source.data), np.uint8(0x7F), codes.numpy()), tl.float8e4nv)
    if source.dtype == tl.float8e4nv:
        return TensorHandle(_widened(source).data.astype(np.float16), tl.float16)
    return original(source, destination, rounding)


def _binary(original, left, right, operation):
    result = original(_widened(left), _widened(right), operation)
    return _narrowed(result) if left.dtype == tl.bfloat16 and result.data.dtype != bool else result


def _dot(original, a, b, accumulator, precision, *options):
    def operand(handle):
        """Tensor cores drop the last 13 bits of a float32."""
        if handle.dtype == tl.float32 and precision.name == "TF32":
            return TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)
        return _widened(handle)

    return original(operand(a), operand(b), accumulator, precision, *options)


_BFLOAT16 = {"cast_impl": _cast, "create_fp_to_fp": _cast_float, "binary_op": _binary, "create_dot": _dot}


def _from_nibbles(items, addend, shift, mask, power):
    """Each item shares its register with another, which the mask must keep out."""
    assert mask << shift <= 0xFFFF
    masked = TensorHandle(items.handle.data.view(np.uint16) >> shift & mask, tl.bfloat16)
    product = _widened(masked).data * _widened(TensorHandle(np.array([power], np.uint16), tl.bfloat16)).data
    total = _narrowed(TensorHandle(product + _widened(addend.handle).data, tl.float32))
    return tl.core.tensor(total, tl.block_type(tl.bfloat16, list(total.data.shape)))


def _inline_asm(text, constraints, arguments, dtype, is_pure, pack, _semantic=None):
    if text.startswith(("prefetch.global.L2", "fence.acq_rel", "bar.sync", "setmaxnreg")):
        return None
    if text == "cvt.rn.bf16x2.f32 $0, $2, $1;":
        return tl.core.tensor(_narrowed(arguments[0].handle), tl.block_type(dtype, arguments[0].type.shape))
    if text == "mov.b32 $0, $1;":
        return arguments[0]
    if selector := re.fullmatch(r"prmt\.b32 \$0, \$1, 0, 0x(\w{4});", text):
        words = ptx.permuted(arguments[0].handle.data.astype(np.int32), int(selector[1], 16))
        return tl.core.tensor(TensorHandle(words, tl.int32), arguments[0].type)
    if dtype == tl.float16:
        return ptx.run_packed(text, arguments[0])
    if found := _NIBBLES.fullmatch(text):
        return _from_nibbles(*arguments, int(found[1]), int(found[2], 16), int(found[3], 16))
    assert "mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;" in text, text  # a product, plus -0
    return arguments[0] * arguments[1]
