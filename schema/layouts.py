"""How a bundle holds a matrix: the part of a weight format that ops, kernels and reports need.

A quantized [N, K] matrix is up to three arrays, and its value is code x scale x factor:

weight   uint8 [N, K / item_columns]; of two codes in a byte, the even column's is low
scales   [N / g, ceil(K / scale_columns)]; g is 1 unless they are float32, and only those may be absent.
         A row of bytes may be padded to whole words, since a kernel cannot fetch less than that ahead of its use
factors  float32 [N / g], or absent

Each `g` neighbouring rows share an entry; g follows from the shapes. That lets stacked tensors keep their own scales.

Checkpoints, lookup tables and format 1 hold E2M1 codes in that order. For a matmul they are `interleaved`: the bits of
each 32-bit word move as `INTERLEAVED_BITS` says, so that two neighbouring columns soon make one register.

INT4's value is (code - zero) x scale, and its arrays are in the order in which a kernel reads them. K is padded to
blocks of 128 columns, and the rows of a `tile_height` alternate after each block of codes and each word of scales:

weight   uint8 [N, K / 2]; a block is 32 items of 16 bits, and nibble p of item i is the code of column 32 p + i
scales   int32 [N, blocks x block_words]; a block's start with its zeros, a byte each, and end with its scales
order    int32 [N / g, K], or absent: the input that each column multiplies, or -1 for none
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NewType, get_args

from recipec.schema.buffers import DType

Int4Layout = NewType("Int4Layout", str)  # from `int4_layout`
Layout = Literal["plain", "nvfp4", "mxfp4", "nvfp4/interleaved", "mxfp4/interleaved", "mxfp8", "fp8"] | Int4Layout
Operand = Literal["weight", "scales", "factors", "order"]
FloatType = Literal["bfloat16", "float16", "float32"]

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Where each column's bits go, from the lowest to the sign. A bfloat16 wants them at 6, 7, 8 and 15, so three pairs lie
# there once the word is rotated right by 0, 3 and 6. The fourth has what is left, and gets there by a multiply.
INTERLEAVED_BITS = (
    *((6, 7, 8, 15), (22, 23, 24, 31)),
    *((9, 10, 11, 18), (25, 26, 27, 2)),
    *((12, 13, 14, 21), (28, 29, 30, 5)),
    *((4, 0, 1, 3), (20, 16, 17, 19)),
)
INT4_BLOCK, INT4_PLANE = 128, 32  # columns; a plane is those of a block that have the same nibble
INT4_GROUPS = (32, 64, 128)  # columns to a scale
INT4_MIDDLE = 8  # the zero of a layout that stores none


@dataclass(frozen=True)
class MatrixLayout:
    name: Layout
    code: Literal["e2m1", "e4m3", "int4"] | None = None  # None: it holds values, in the bundle's dtype
    scale: Literal["e4m3", "e8m0"] | FloatType | None = None  # an E8M0 byte stands for 2 ** (byte - 127)
    scale_columns: int = 1  # that share a scale
    bits: float = 16  # of a value with its share of a scale, in a kernel's shared memory
    input_multiple: int = 1  # that a kernel needs of K: a scale's columns, or a word's
    regrouped: int = 1  # half of Triton's kWidth for its loads: see `as_operand` in multiply.j2
    has_zeros: bool = False
    interleaved: bool = False

    @property
    def title(self) -> str:
        return self.name.partition("/")[0].upper()

    @property
    def for_matmuls(self) -> Layout:
        return _INTERLEAVED.get(self.name, self.name)

    @property
    def integer(self) -> bool:
        return self.code == "int4"

    @property
    def quantized(self) -> bool:
        return self.code is not None

    @property
    def item_columns(self) -> int:
        """How many of the matrix's columns one item of its `weight` array holds."""
        return 2 if self.code in ("e2m1", "int4") else 1

    @property
    def run(self) -> int:
        """The columns in four words of codes, which a kernel's thread loads together."""
        return 16 * self.item_columns

    @property
    def scale_dtype(self) -> DType:
        return "int32" if self.integer else "float32" if self.float_scales else "uint8"

    @property
    def float_scales(self) -> bool:
        """Such scales multiply the sum of one step over K. Others are unpacked with the codes."""
        return self.scale == "float32" and not self.integer

    @property
    def scale_bytes(self) -> int:
        """Of INT4, as are the following."""
        return 4 if self.scale == "float32" else 2

    @property
    def block_groups(self) -> int:
        return INT4_BLOCK // self.scale_columns

    @property
    def block_words(self) -> int:
        return math.ceil(self.block_groups * (self.has_zeros + self.scale_bytes) / 4)

    @property
    def first_scale_byte(self) -> int:
        return 4 * self.block_words - self.block_groups * self.scale_bytes

    def in_groups_of(self, columns: int) -> Int4Layout:
        return int4_layout(columns, str(self.scale), self.has_zeros)


def tile_height(rows: int) -> int:
    """Of an INT4 matrix: the rows whose codes lie together, so that a warp reads whole lines."""
    return math.gcd(rows, 16)


def int4_layout(group: int, scale: str, has_zeros: bool) -> Int4Layout:
    return Int4Layout(f"int4/{group}/{scale}{'' if has_zeros else '/symmetric'}")


def _int4(group: int, scale: FloatType, has_zeros: bool) -> MatrixLayout:
    layout = MatrixLayout(int4_layout(group, scale, has_zeros), "int4", scale, group, has_zeros=has_zeros)
    return replace(layout, bits=4 + 32 * layout.block_words / INT4_BLOCK)


LAYOUTS: dict[str, MatrixLayout] = {
    layout.name: layout
    for layout in (
        MatrixLayout("plain"),
        MatrixLayout("nvfp4", "e2m1", "e4m3", scale_columns=16, bits=4.5, input_multiple=16, regrouped=4),
        MatrixLayout("mxfp4", "e2m1", "e8m0", scale_columns=32, bits=4.25, input_multiple=32, regrouped=4),
        MatrixLayout("mxfp8", "e4m3", "e8m0", scale_columns=32, bits=8.25, input_multiple=32, regrouped=4),
        MatrixLayout("fp8", "e4m3", "float32", scale_columns=128, bits=8.25, input_multiple=4, regrouped=2),
        *itertools.starmap(_int4, itertools.product(INT4_GROUPS, get_args(FloatType), (False, True))),
    )
}
_INTERLEAVED: dict[Layout, Layout] = {"nvfp4": "nvfp4/interleaved", "mxfp4": "mxfp4/interleaved"}
LAYOUTS |= {name: replace(LAYOUTS[own], name=name, interleaved=True) for own, name in _INTERLEAVED.items()}
