"""The prologues and epilogues of a matmul: what it takes over from the ops around it.

Each is a function of `y`, the float32 result so far for the live rows, and returns the next. Its other parameters
become operands and attributes of the `linear` op. Its kernel is the macro of the same name in
`codegen/kernels/matmul/fused.j2`. The fusion pass, the torch functions and the lowerings all read the lists below.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recipec.ops.attention import dense
from recipec.ops.layers import elementwise
from recipec.ops.registry import In, MaybeIn, MaybeOut, Out

SQUARE_GROUP = 16  # columns to one partial sum of squares; every tile's width is a multiple of it


@dataclass(frozen=True)
class Fused:
    function: Callable[..., Tensor]
    switch: str  # the operand or attribute that asks for it
    activation: str | None = None  # an op from `x` to `out` that the fusion pass replaces by it, attributes and all
    narrowing: int = 1  # columns that it takes for each that it gives
    after_narrowing: bool = True  # whether its kernel can follow one that narrows
    excludes: tuple[str, ...] = ()  # other earlier ones that it cannot follow

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]


def finish_norm(y: Tensor, x: In, squares: In, summed_squares: MaybeOut = None, *, eps: float = 0.0) -> Tensor:
    """Divides by the root mean square of the row that `start_norm` was given. Its `weighted` is this matmul's `x`.

    `summed_squares` are the same squares as one group, for a later matmul.
    """
    totals = squares[:, : len(y)].sum(0)
    if summed_squares is not None:
        summed_squares[0, : len(y)] = totals
    return y * torch.rsqrt(totals / x.shape[1] + eps)[:, None]


def add_bias(y: Tensor, bias: In, *, first_column: int = 0, bias_share: float = 1.0) -> Tensor:
    """Ranks whose results are summed each add their share."""
    return y + bias[first_column : first_column + y.shape[1]] * bias_share


def swiglu(y: Tensor, *, limit: float = 0.0) -> Tensor:
    return elementwise.gated(y, limit)


def geglu(y: Tensor) -> Tensor:
    return elementwise.gelu_gated(y)


def interleaved_swiglu(y: Tensor, *, limit: float) -> Tensor:
    """gpt-oss's. Each gate is followed by its value."""
    gate, value = y[:, 0::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (value + 1)


def soft_cap(y: Tensor, *, cap: float) -> Tensor:
    return cap * (y / cap).tanh()


def apply_gelu(y: Tensor, *, gelu: str) -> Tensor:
    """The form is "erf" or "tanh"."""
    return torch.nn.functional.gelu(y, approximate="tanh" if gelu == "tanh" else "none")


def order_columns(y: Tensor, *, out_run: int) -> Tensor:
    """For a matmul with this `x_run`: each four runs of so many columns take turns, two columns at a time."""
    return torch.unflatten(y, 1, (-1, 4, out_run // 2, 2)).transpose(2, 3).flatten(1)


def add_experts(y: Tensor, routed: In, shares: In) -> Tensor:
    """A shared expert's output is weighted by the last of a row's `shares`, and the `routed` ones by theirs."""
    return weighted_sum(routed, shares, len(y)) + y * shares[: len(y), -1:]


def add_residual(y: Tensor, residual: In) -> Tensor:
    return y + residual[: len(y)]


def add_normed(
    y: Tensor,
    out: Out,
    post_norm: In,
    stream: In,
    layer_scale: MaybeIn = None,
    arrivals: MaybeIn = None,
    *,
    post_eps: float,
) -> Tensor:
    """The rounded result goes through the op of this name, which needs whole rows.

    Given `arrivals`, a zero in which the kernel's blocks count themselves, the last of them finishes the rows and puts
    the zero back. Otherwise a second launch finishes them, with the same bits.
    """
    return elementwise.normed_sum(y.to(out.dtype).float(), post_norm, stream, layer_scale, post_eps)


def start_norm(y: Tensor, out: Out, norm_weight: In, weighted: Out, out_squares: Out) -> Tensor:
    """Half of an RMS norm of the rounded result: that times the weight, and its sums of squares, [group, row]."""
    rounded = y.to(out.dtype).float()
    weighted[: len(y)] = rounded * norm_weight
    rounded = torch.nn.functional.pad(rounded, (0, -y.shape[1] % SQUARE_GROUP))
    out_squares[:, : len(y)] = (rounded * rounded).view(len(y), -1, SQUARE_GROUP).sum(2).T
    return y


def second_norm(y: Tensor, out: Out, second_norm_weight: In, second_weighted: Out) -> Tensor:
    """Another norm of the same result, which shares the sums of squares of `start_norm`."""
    second_weighted[: len(y)] = y.to(out.dtype).float() * second_norm_weight
    return y


def third_norm(y: Tensor, out: Out, third_norm_weight: In, third_weighted: Out) -> Tensor:
    return second_norm(y, out, third_norm_weight, third_weighted)


def rope_store(y: Tensor, angles: In, rows: In, count: In, page_table: In, out: Out, cache: Out) -> Tensor:
    """The rounded result goes through the op of this name, and the queries are left."""
    dense.rope_store(y.to(out.dtype), angles, rows, count, page_table, out, cache)
    return out[: len(y)]


# A prologue stands for an op on `x`. It must commute with the matmul, since it runs afterwards, off the inner loop.
PROLOGUES = [Fused(finish_norm, "squares")]
EPILOGUES = [  # in the order in which they run
    Fused(add_bias, "bias"),
    Fused(swiglu, "gated", activation="swiglu", narrowing=2),
    Fused(geglu, "gelu_gated", activation="geglu", narrowing=2),
    Fused(interleaved_swiglu, "interleaved", narrowing=2),
    Fused(apply_gelu, "gelu"),
    Fused(soft_cap, "cap"),
    Fused(order_columns, "out_run"),
    Fused(add_experts, "routed", after_narrowing=False),
    Fused(add_residual, "residual"),
    Fused(add_normed, "post_norm", after_narrowing=False, excludes=("add_residual",)),
    Fused(start_norm, "norm_weight", after_narrowing=False),
    Fused(second_norm, "second_norm_weight"),
    Fused(third_norm, "third_norm_weight"),
    Fused(rope_store, "cache", after_narrowing=False, excludes=("add_experts", "add_residual", "add_normed")),
]


def asked_for(arguments: Mapping[str, object]) -> list[Fused]:
    """Those that an op with these operands and attributes runs, in order."""
    given = [own for own in PROLOGUES + EPILOGUES if own.switch in arguments]
    return [own for own in given if isinstance(value := arguments[own.switch], Tensor) or value]


def can_append(arguments: Mapping[str, object], name: str) -> bool:
    """Whether such an op can run this epilogue after all that it has."""
    index = [own.name for own in EPILOGUES].index(name)
    new, present = EPILOGUES[index], asked_for(arguments)
    if not new.after_narrowing and any(own.narrowing > 1 for own in present):
        return False
    return not any(own in EPILOGUES[index:] or own.name in new.excludes for own in present)


def finished(y: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """Runs what the arguments ask for. An unknown one is refused, since leaving it out would give a wrong result."""
    if unknown := set(arguments).difference(*((own.switch, *own.parameters) for own in PROLOGUES + EPILOGUES)):
        raise TypeError(f"a matmul takes no {', '.join(sorted(unknown))}")
    for own in asked_for(arguments):
        y = own.function(y, **{name: arguments[name] for name in own.parameters if name in arguments})
    return y


def weighted_sum(routed: Tensor, shares: Tensor, live: int) -> Tensor:
    """Of the outputs of each live row's experts, in routing order."""
    outputs = torch.unflatten(routed, 0, (len(shares), -1))[:live]
    total = torch.zeros(live, routed.shape[1])
    for rank in range(outputs.shape[1]):
        total += outputs[:, rank] * shares[:live, rank, None]
    return total
