"""Runs the PTX of `warpgroups.j2` for all of a block's threads in lockstep.

A stage's copy lands at once, and a weight's when it is waited for. A wgmma reads and writes only then too, so a stage
or a register that is used too early gives wrong sums. Since no thread can run ahead here, a barrier that is not ready
would never be, and fails.
"""

import ctypes
import operator
import re

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_SHARED_START = 1024 + 128
_STATEMENT = re.compile(r"(?:@(!?)(\w+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^, ]+")
_SMALL_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn, "f32": torch.float32}
_ARITHMETIC = {
    "mov": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "div": operator.floordiv,
    "rem": operator.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": lambda a, first, count: a >> first & (1 << count) - 1,
    "shf": lambda low, high, right: low >> right | high << 32 - right,
}


def _floats(bits, kind):
    """[thread, lane] of the values in each thread's 32 bits."""
    words = torch.from_numpy(np.ascontiguousarray(bits).astype(np.uint32).view(np.int32))
    return words[..., None].view(_SMALL_FLOATS[kind]).double().numpy()


def _bits(values, kind):
    lanes = torch.from_numpy(np.ascontiguousarray(values)).float().to(_SMALL_FLOATS[kind]).view(torch.uint8).numpy()
    return sum(lanes[..., index].astype(np.int64) << 8 * index for index in range(lanes.shape[-1]))


def _permuted(a, b, selector):
    picked = [(a | b << 32) >> 8 * (selector >> shift & 7) & 255 for shift in (0, 4, 8, 12)]
    return sum(np.where(selector >> 4 * i & 8, (byte >> 7) * 255, byte) << 8 * i for i, byte in enumerate(picked))


class Block:
    """`check` is given every global address that is read."""

    def __init__(self, threads, shared_bytes, check):
        self._threads, self._check = threads, check
        self.shared = np.full(_SHARED_START + shared_bytes, 255, np.uint8)

    def run(self, text, arguments):
        """Gives NotImplemented for PTX that is no piece of the loop."""
        data, words = [own.handle.data for own in arguments], self.shared.view(np.int32)
        if "marker" in text:
            return tl.core.tensor(TensorHandle(np.array([len(self.shared)], np.int32), tl.int32), tl.int32)
        if "wgmma" in text:
            return self._run_loop(text, [int(own.item()) for own in data])
        if "tensormap" in text:
            return self._write_map(text, *(int(own.item()) for own in data))
        if "st.shared" in text:
            words[data[0] // 4] = data[1]
            return None
        if "ld.shared" in text:
            sums = words[data[0] // 4].view(np.float32)
            return tl.core.tensor(TensorHandle(sums, tl.float32), tl.block_type(tl.float32, list(sums.shape)))
        return NotImplemented

    def barrier(self):
        pass

    def end(self):
        pass

    def _write_map(self, text, at, source):
        """In a format of its own, since that of a GPU is opaque."""
        fields = (("global_stride", 0), ("global_dim", 0), ("global_dim", 1), ("box_dim", 1))
        sizes = [int(re.search(rf"{name}\S+ \[map\], {axis}, (\d+);", text)[1]) for name, axis in fields]
        self._check(np.array([at, at + 127]))
        ctypes.memmove(at, np.array([source, *sizes], np.int64).tobytes(), 40)

    def _run_loop(self, text, inputs):
        self._values = {f"${index}": np.full(self._threads, value) for index, value in enumerate(inputs, 1)}
        self._values |= {"%tid.x": np.arange(self._threads), "totals": 0}
        self._local, self._barriers, self._groups, self._issued, self._copies = {}, {}, [], [], [[]]
        lines = re.sub(r"(?m)(^|\s)[{}](?=\s|$)", " ", text)
        statements = [own.strip() for own in re.sub(r"(?<![:\w])(\w+):(?!:)", r"\1:;", lines).split(";")]
        at, running, rejoining = 0, np.full(self._threads, True), None
        while at < len(statements):
            running = running | (at == rejoining)
            statement, at = statements[at], at + 1
            if not statement or statement.startswith(".") or statement.endswith(":"):
                continue
            negated, predicate, name, rest = _STATEMENT.fullmatch(statement).groups()
            active = running & (self._values[predicate] != bool(negated) if predicate else True)
            if not active.any():
                continue
            if name.startswith("bra"):
                assert rest != "again", f"threads hang at {statements[at - 2 : at]}"
                label = f"{rest}:"
                target = statements.index(label, at if label in statements[at:] else 0)
                if active.all():
                    at = target
                else:  # whole warps skip ahead, and wait there for the others
                    assert target > at and running.all() and (active == active[::32].repeat(32)).all()
                    running, rejoining = ~active, target
            else:
                with np.errstate(all="ignore"):
                    self._execute(name.split("."), _OPERAND.findall(rest), active)
        assert not self._groups and not self._barriers and not any(self._copies)

    def _value(self, operand):
        if operand.startswith("["):
            return sum(self._value(term) for term in operand[1:-1].split(" + "))
        if operand.startswith("{"):
            return [self._value(name) for name in operand[1:-1].split(", ")]
        return np.broadcast_to(int(operand, 0) if operand[0].isdigit() else self._values[operand], self._threads)

    def _set(self, operand, values, active):
        names = operand.strip("{}").split(", ")
        for name, value in zip(names, values if len(names) > 1 else [values], strict=True):
            self._values[name] = np.where(active, value, self._values.get(name, -1))

    def _execute(self, parts, operands, active):
        name, kind = parts[0], parts[-1]
        if name in ("bar", "prefetch", "fence"):
            return
        if name in ("ld", "ldmatrix", "st", "cp", "mbarrier", "wgmma"):
            getattr(self, f"_{name}")(parts, operands, active)
            return
        target, sources = operands[0], [self._value(own) for own in operands[1:]]
        if kind == "s32":
            sources = [own.astype(np.int32).astype(np.int64) for own in sources]
        if name == "setp":
            result = getattr(operator, parts[1])(*sources[:2]) & (sources[2] if "and" in parts else 1)
        elif name == "mov" and target.startswith("{"):
            result = [sources[0] & 0xFFFF, sources[0] >> 16]
        elif name == "mov" and isinstance(sources[0], list):
            result = sources[0][0] | sources[0][1] << (32 if kind == "b64" else 16)
        elif name == "shfl":
            result = sources[0][::32].repeat(32)
        elif name == "elect":
            target, result = target.removeprefix("_|"), np.arange(self._threads) % 32 == 0
        elif name == "prmt":
            result = _permuted(*sources)
        elif name == "cvt":
            to, lanes = parts[-2].removesuffix("x2"), 2 if kind.endswith("x2") else 1
            values = [_floats(own, kind.removesuffix("x2"))[:, :lanes] for own in reversed(sources)]
            result = _bits(np.concatenate(values, 1), to)
        elif kind == "u16x2":
            result = sum(_ARITHMETIC[name](*(own >> shift & 0xFFFF for own in sources)) << shift for shift in (0, 16))
        elif (number := kind.removesuffix("x2")) in _SMALL_FLOATS:
            result = _bits(_ARITHMETIC[name](*(_floats(own, number) for own in sources)), number)
        else:
            result = _ARITHMETIC[name](*sources) & (-1 if "wide" in parts or kind.endswith("64") else 0xFFFFFFFF)
        self._set(target, result, active)

    def _read(self, addresses, size):
        assert not (addresses % min(size, 16)).any()
        self._check(np.concatenate([addresses, addresses + size - 1]))
        return np.frombuffer(b"".join(ctypes.string_at(at, size) for at in addresses.tolist()), np.uint8)

    def _ld(self, parts, operands, active):
        addresses = self._value(operands[1])
        if "local" in parts:
            words = self._local[addresses[0]]
        else:
            count = operands[0].count(",") + 1
            assert not (addresses % (4 * count)).any()
            words = self.shared.view(np.uint32)[addresses // 4 + np.arange(count)[:, None]].astype(np.int64).squeeze()
        self._set(operands[0], words, active)

    def _ldmatrix(self, parts, operands, active):
        rows = self._value(operands[1]).reshape(-1, 4, 8, 1).transpose(1, 0, 2, 3)  # [matrix, warp, row, 1]
        words = self.shared.view(np.uint32)[rows // 4 + np.arange(4)]
        self._set(operands[0], words.reshape(4, -1).astype(np.int64), active)

    def _st(self, parts, operands, active):
        addresses, values = map(self._value, operands)
        if "local" in parts:
            self._local[addresses[0]] = values
        else:
            words = np.atleast_2d(values)
            self.shared.view(np.uint32)[addresses // 4 + np.arange(len(words))[:, None]] = words

    def _cp(self, parts, operands, active):
        if parts[2] == "bulk":
            (thread,) = np.flatnonzero(active)
            inputs = re.findall(r"[$\w]+", " ".join(operands))
            self._copy_stage(*(int(self._value(own)[thread]) for own in inputs))
        elif parts[2] == "commit_group":
            self._copies.append([])
        elif parts[2] == "wait_group":
            while len(self._copies) > 1 + int(operands[0]):
                for to, values in self._copies.pop(0):
                    self.shared[to] = values
        else:
            to, start, size = (self._value(own)[active] for own in operands[:3])
            self._copies[-1].append(((to[:, None] + np.arange(size[0])).ravel(), self._read(start, size[0])))
            self.shared[self._copies[-1][-1][0]] = 255

    def _copy_stage(self, to, tensor_map, byte, first_row, barrier):
        source, stride, row_bytes, rows, height = self._read(np.array([tensor_map]), 40).view(np.int64)
        assert to % 1024 == 0 and byte + 128 <= row_bytes and self._barriers[barrier].pop() == 128 * height
        values = self._read(source + stride * np.arange(first_row, min(rows, first_row + height)) + byte, 128)
        at = to + np.arange(128 * height)
        self.shared[at ^ at >> 3 & 0x70] = np.pad(values, (0, len(at) - len(values)))

    def _mbarrier(self, parts, operands, active):
        """A barrier is the arrivals that complete a phase, those so far, and then any bytes that it expects."""
        addresses = self._value(next(own for own in operands if own.startswith("[")))[active].tolist()
        if "init" in parts:
            self._barriers |= {at: [int(operands[1]), 0] for at in addresses}
        elif "try_wait" in parts:
            size, arrived = self._barriers[addresses[0]]
            self._set(operands[0], self._value(operands[2]) != arrived // size % 2, active)
        for at in addresses:
            if "arrive" in parts:
                self._barriers[at][1] += 1
                self._barriers[at] += map(int, operands[2:])
            elif "inval" in parts:
                del self._barriers[at]

    def _wgmma(self, parts, operands, active):
        if parts[1] == "mma_async":
            self._issued.append((parts[-1], *operands[:2], self._value(operands[2])[0], operands[3] == "1"))
        elif parts[1] == "commit_group":
            self._groups, self._issued = [*self._groups, self._issued], []
        while parts[1] == "wait_group" and len(self._groups) > int(operands[0]):
            for instruction in self._groups.pop(0):
                self._multiply(*instruction)

    def _multiply(self, kind, total, left, descriptor, adds):
        assert descriptor >> 32 == 0x40000040  # swizzled by 128 bytes, with 1,024 from one eight rows to the next
        rows = 2 * len(total.split(","))
        at = (descriptor & 0x3FFF) * 16 + 128 * np.arange(rows)[:, None] + np.arange(0, 32, 4)
        b = _floats(self.shared.view(np.uint32)[(at ^ at >> 3 & 0x70) // 4], kind).reshape(rows, 2, 4, -1)
        a = _floats(np.stack(self._value(left)), kind).reshape(2, 2, self._threads // 4, 4, -1)
        sums = np.einsum("krgtl,nktl->nrg", a, b).reshape(rows // 8, 4, 2, 2, -1)
        sums = sums.transpose(0, 3, 2, 4, 1).reshape(rows // 2, self._threads, 1)
        self._set(total, _bits(sums + (_floats(np.stack(self._value(total)), "f32") if adds else 0), "f32"), True)
