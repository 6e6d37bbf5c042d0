"""A kernel's source, rendered from a template and specialised.

A Triton template is its kernel's body, and may set `functions` to the device functions that it calls, and `gluon` if
it is in that dialect. It sees its lowering's constants, the kernel's `parameters`, the records of `schema.records`, and
the macro files named below.
"""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jinja2

from recipec.schema import records
from recipec.schema.buffers import PAGE_TOKENS

Constant = bool | int | float | str | tuple[int | str, ...] | None
Constants = dict[str, Constant]
Language = Literal["triton", "cuda"]

_MACRO_FILES = {"c": "common", "hc": "hyperconnections"} | {
    name: name
    for name in (
        "multiply",
        "fused",
        "weights",
        "integers",
        "pipeline",
        "fragments",
        "threads",
        "warpgroups",
        "fp8_inputs",
        "kv",
        "rope",
        "latent_rope",
        "softmax",
        "walking",
        "merging",
        "in_groups",
        "in_window",
        "selector",
        "rings",
        "delta",
        "sampler",
        "routing",
        "mixing",
        "unsorted",
    )
}


@dataclass(frozen=True)
class KernelSource:
    symbol: str
    text: str
    signature: tuple[tuple[str, str], ...]  # (parameter, Triton type)
    warps: int
    stages: int
    contract: bool  # whether a multiply and an add may become one instruction, which rounds differently
    language: Language = "triton"
    registers: int | None = None  # of a thread, at most
    wgmma: bool = True  # whether Triton may use it or tcgen05, which take the right operand from shared memory alone
    spread: bool = False  # see `schema.manifest.Kernel`
    alone: bool = False  # a block asks for so much shared memory that a multiprocessor has no room for a second
    own_shared_bytes: int = 0  # that it lays out itself, after Triton's: see `threads.j2`
    lent_shared_bytes: int = 0  # at the start of those, which Triton may have too: the kernel never needs both at once

    @functools.cached_property
    def name(self) -> str:
        """Equal kernels get equal names, which is how they are deduplicated."""
        limit = [self.registers] * bool(self.registers) + ["mma.sync"] * (not self.wgmma) + ["spread"] * self.spread
        limit += ["alone"] * self.alone
        identity = json.dumps([self.text, self.signature, self.warps, self.stages, self.contract, *limit])
        return f"{self.symbol}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _halvings(size: int, until: int) -> list[int]:
    """size / 2, size / 4, ..., until."""
    return [size >> shift for shift in range(1, (size // until).bit_length())]


_KERNELS = Path(__file__).with_name("kernels")  # a template's name is its kernel's, and so is unique among the domains
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_KERNELS, *sorted(path.parent for path in _KERNELS.glob("*/__init__.py"))]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {name: value for name, value in vars(records).items() if name[0].isupper()}
_TEMPLATES.globals |= {"PAGE_TOKENS": PAGE_TOKENS, "power_of_two": power_of_two, "halvings": _halvings}


@dataclass
class _Macros:
    """A macro file, which is evaluated at first use: only the kernels that use it have its constants."""

    _file: str
    _context: dict[str, Any]

    @functools.cached_property
    def _module(self) -> object:
        return _TEMPLATES.get_template(f"{self._file}.j2").make_module(self._context)

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


@functools.lru_cache(maxsize=4096)
def render(
    template: str,
    signature: tuple[tuple[str, str], ...],
    warps: int,
    stages: int,
    contract: bool,
    language: Language,
    **constants: Constant,
) -> KernelSource:
    """Cached, since every layer of every program asks for the same few kernels."""
    context: dict[str, Any] = {"symbol": template, "parameters": dict(signature), **constants}
    assert not context.keys() & _MACRO_FILES.keys(), f"a macro file would hide a constant of {template}"
    context |= {name: _Macros(file, context) for name, file in _MACRO_FILES.items()}
    body = _TEMPLATES.get_template(f"{template}.j2").make_module(context)
    text = _TEMPLATES.get_template("kernel.j2").render(context, body=body) if language == "triton" else str(body)
    text = re.sub(r"(?m)^ +\n", "", text)  # where a macro had nothing to add
    own, lent = (int(context.get(name, 0)) for name in ("own_shared_bytes", "lent_shared_bytes"))
    source = KernelSource(template, text, signature, warps, stages, contract, language)
    return replace(source, own_shared_bytes=own, lent_shared_bytes=lent)
