"""Runs the instructions of `threads.j2` in the interpreter, where a thread's scalar is an array over the block.

Warps run in step, but each byte of shared memory remembers who has used it since the last barrier. So a missing
barrier or wait fails, as does a vector access that meets itself in a bank.
"""

import re
from collections import deque

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_NOBODY, _SEVERAL = -1, -2
_MARKER = 128  # bytes before the dynamic ones


def _array(value, dtype=np.int32):
    return np.asarray(value.handle.data if isinstance(value, tl.core.tensor) else value).astype(dtype)


def _tensor(data, dtype=tl.int32):
    data = np.ascontiguousarray(data)
    return tl.core.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _pairs(words):
    """float64 [..., 2]"""
    halves = np.ascontiguousarray(words)[..., None].view(np.uint16)
    return (halves.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


class Block:
    def __init__(self, threads, shared_bytes):
        self._thread, size = np.arange(threads, dtype=np.int32), _MARKER + shared_bytes
        self._memory, self._is_defined = np.zeros(size, np.uint8), np.zeros(size, bool)
        self._writer, self._reader = np.full(size, _NOBODY), np.full(size, _NOBODY)
        self._open, self._groups = [], deque()

    def run(self, text, arguments):
        """Gives NotImplemented for an instruction that is not one of these."""
        for pattern, method in self._INSTRUCTIONS.items():
            if found := re.search(pattern, text):
                return method(self, *found.groups(), *arguments)
        return NotImplemented

    def barrier(self):
        self._writer[:] = self._reader[:] = _NOBODY

    def end(self):
        assert not any([self._open, *self._groups]), "a block ends with copies in flight"

    def _keep_threads(self, count):
        """The others are idle. Here they repeat the first, since a tensor's size must be a power of two."""
        self._thread %= int(count)
        return tl.full((), 1, tl.int32)

    def _places(self, at, size):
        """[..., byte]"""
        at = _array(at)
        assert (at % size == 0).all() and at.min() >= _MARKER, "a misaligned or stray address in shared memory"
        if size == 16:  # eight threads at a time
            quarters = at.reshape(-1, 8) // 16
            meet = (quarters[:, None] != quarters[..., None]) & ((quarters[:, None] - quarters[..., None]) % 8 == 0)
            assert not meet.any(), "a bank conflict"
        return at[..., None] + np.arange(size)

    def _use(self, places, own, *others):
        """A tensor's elements may be in any warp."""
        is_threads = places.shape[:-1] == self._thread.shape
        warps = np.broadcast_to(self._thread[:, None] // 32 if is_threads else _SEVERAL, places.shape)
        for users in others:
            assert ((users[places] == _NOBODY) | ((users[places] == warps) & is_threads)).all(), "a race"
        before = own[places]
        own[places] = warps
        own[places[(own[places] != warps) | ((before != _NOBODY) & (before != warps))]] = _SEVERAL

    def _read(self, at, size):
        places = self._places(at, size)
        assert self._is_defined[places].all(), "shared memory is read before it is written"
        self._use(places, self._reader, self._writer)
        return self._memory[places]

    def _write(self, places, data):
        self._use(places, self._writer, self._reader, self._writer)
        self._memory[places], self._is_defined[places] = data, True

    def _copy(self, size, to, source, wanted, *policy):
        places, wanted = self._places(to, int(size)), np.broadcast_to(_array(wanted) != 0, self._thread.shape)
        assert (_array(source, np.int64)[wanted] % int(size) == 0).all(), "a misaligned copy"
        data = tl.load(source[:, None] + tl.arange(0, int(size))[None, :], _tensor(wanted[:, None], tl.int1), other=0)
        self._use(places, self._writer, self._reader, self._writer)
        self._is_defined[places] = False
        self._open.append((places, data.handle.data * wanted[:, None]))

    def _commit(self):
        self._groups.append(self._open)
        self._open = []

    def _wait(self, pending):
        while len(self._groups) > int(pending):
            for copy in self._groups.popleft():
                self._write(*copy)

    def _wait_for_all(self):
        self._commit()
        self._wait(0)

    def _prefetch(self, source, wanted):
        tl.load(source, _tensor(np.broadcast_to(_array(wanted) != 0, self._thread.shape), tl.int1), other=0)

    def _store(self, to, value):
        places = self._places(to, 4)
        self._write(places, np.broadcast_to(_array(value), places.shape[:-1]).copy()[..., None].view(np.uint8))

    def _load(self, bits, at):
        return _tensor(self._read(at, int(bits) // 8).view(f"u{int(bits) // 8}")[..., 0].astype(np.int32))

    def _load_words(self, at):
        return tuple(map(_tensor, self._read(at, 16).view(np.int32).T))

    def _load_matrices(self, at):
        """Eight threads point at a matrix's rows, and each thread gets one word of it."""
        words = self._read(at, 16).view(np.int32).reshape(-1, 4, 32)
        return tuple(_tensor(words[:, matrix].flatten()) for matrix in range(4))

    def _spread(self, *values, dtype=np.int32):
        return np.stack([np.broadcast_to(_array(value, dtype), self._thread.shape) for value in values])

    def _permute(self, low, high, selector):
        source = np.ascontiguousarray(self._spread(low, high).T).view(np.int8)
        nibbles = [int(_array(selector).item()) >> shift & 15 for shift in (0, 4, 8, 12)]
        picked = np.stack([source[:, nibble & 7] >> (7 if nibble & 8 else 0) for nibble in nibbles], -1)
        return _tensor(picked.view(np.int32)[:, 0])

    def _twice(self, half, both):
        return self._permute(both, 0, 0x1010 if half == "low" else 0x3232)

    def _fma(self, *values):
        a, b, c = _pairs(self._spread(*values))
        return _tensor(torch.from_numpy(a * b + c).bfloat16().view(torch.int32).numpy()[:, 0])

    def _mma(self, *values):
        a = _pairs(self._spread(*values[:4])).reshape(2, 2, -1, 8, 8)  # [half of K, half of the rows, warp, g, column]
        b = _pairs(self._spread(*values[4:6])).reshape(2, -1, 8, 8)
        products = np.einsum("khwgc,kwnc->hwgn", a, b).reshape(2, -1, 2).transpose(0, 2, 1).reshape(4, -1)
        sums = (products + self._spread(*values[6:], dtype=np.float32)).astype(np.float32)
        return tuple(_tensor(own, tl.float32) for own in sums)

    _INSTRUCTIONS = {  # noqa: RUF012
        r"set\.lt\.u32\.u32 t, t, (\d+)": _keep_threads,
        r"^bar\.sync \$1": lambda self, number: self.barrier(),  # slices share nothing
        r"%tid\.x": lambda self: _tensor(self._thread),
        r"%dynamic_smem_size": lambda self: len(self._memory),
        r"createpolicy|\.pragma|bar\.warp\.sync": lambda self: 0,
        r"cp\.async\.c[ag]\.shared\.global\S* \[\$1\], \[\$2\], (\d+)": _copy,
        r"cp\.async\.commit_group": _commit,
        r"cp\.async\.wait_group (\d+)": _wait,
        r"cp\.async\.wait_all": _wait_for_all,
        r"@p prefetch": _prefetch,
        r"st\.shared\.b32": _store,
        r"ld\.shared\.[ub](\d+)": _load,
        r"ld\.shared\.v4\.b32": _load_words,
        r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared": _load_matrices,
        r"^prmt\.b32 \$0, \$1, \$2, \$3": _permute,
        r"mov\.b32 \$0, \{(low|high), \1\}": _twice,
        r"^fma\.rn\.bf16x2": _fma,
        r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16": _mma,
    }
