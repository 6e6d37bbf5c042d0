"""Random matrices in every quantized layout."""

from dataclasses import replace

import numpy as np
import torch

from recipec.codegen.kernel import power_of_two
from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import MatmulTile
from recipec.compiler.ir.graph import Matrix
from recipec.compiler.weights.formats import packing
from recipec.schema.layouts import LAYOUTS, tile_height


def small_float(codes, exponent_bits, mantissa_bits):
    """The value of a sign, an exponent and a mantissa, by the textbook."""
    fraction = codes % 2**mantissa_bits / 2**mantissa_bits
    exponent = (codes >> mantissa_bits) % 2**exponent_bits
    magnitude = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - (2 ** (exponent_bits - 1) - 1))
    return np.where(codes >> (exponent_bits + mantissa_bits), -magnitude, magnitude)


def random_matrix(case, name, kind, rows, columns, unit_rows=None, orders=1):
    """Values of about columns ** -0.5. Each `unit_rows` have a factor, or blocks of scales, of their own."""
    layout, units, size = kind.split()[0], rows // (unit_rows or rows), columns**-0.5
    if layout == "plain":
        return Matrix(case.given(name, case.noise(rows, columns, scale=size)))

    def given_bytes(part, low, high, *shape):
        values = torch.randint(low, high, shape, generator=case.generator, dtype=torch.uint8)
        return case.given(f"{name}.{part}", values, dtype="uint8")

    def given_floats(part, scale, *shape):
        values = (0.5 + torch.rand(shape, generator=case.generator)) * scale
        return case.given(f"{name}.{part}", values, dtype="float32")

    if LAYOUTS[layout].integer:
        return _random_integers(case, name, LAYOUTS[layout], rows, columns, orders if kind.endswith("ordered") else 0)
    runs, held = -(-columns // LAYOUTS[layout].scale_columns), LAYOUTS[layout].for_matmuls
    if layout == "nvfp4":
        codes, scales = given_bytes("codes", 0, 256, rows, columns // 2), given_bytes("scales", 40, 60, rows, runs)
        return Matrix(codes, held, scales, given_floats("factors", size / 2, units))
    if layout == "mxfp4":
        codes, middle = given_bytes("codes", 0, 256, rows, columns // 2), 127 + round(np.log2(size / 3))
        return Matrix(codes, held, given_bytes("scales", middle - 2, middle + 2, rows, runs + -runs % 4))
    values = case.noise(rows, columns, scale=16).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = case.given(f"{name}.codes", values, dtype="uint8")
    if layout == "mxfp8":
        middle = 127 + round(np.log2(size / 16))
        return Matrix(codes, layout, given_bytes("scales", middle - 2, middle + 2, rows, runs))
    if kind == "fp8 blocks":
        return Matrix(codes, layout, given_floats("scales", size / 16, units, runs))
    return Matrix(codes, layout, factors=given_floats("factors", size / 16, rows))


def _random_integers(case, name, layout, rows, columns, orders):
    width, generator = -(-columns // 128) * 128, case.generator
    codes = torch.randint(16, (rows, width), generator=generator)
    zeros = torch.randint(6, 10, (rows, width // layout.scale_columns), generator=generator)
    scales = ((0.5 + torch.rand(zeros.shape, generator=generator)) * columns**-0.5 / 4.6).to(
        getattr(torch, layout.scale)
    )
    matrix = integer_matrix(case, name, layout, codes, scales, zeros)
    if not orders:
        return matrix
    order = torch.rand(orders, width, generator=generator).argsort(1)
    return replace(matrix, order=case.given(f"{name}.order", order.where(order < columns, -1)))


def integer_matrix(case, name, layout, codes, scales, zeros):
    columns = np.arange(codes.shape[1])
    rows = packing.Integers(codes.byte().numpy(), scales, zeros.byte().numpy() if layout.has_zeros else None)
    packed = packing.packed(rows, columns, columns // layout.scale_columns, layout)
    ((items, words),) = packing.tiled([packed], tile_height(len(codes)))
    weight = case.given(f"{name}.codes", items.view(np.uint8).reshape(len(codes), -1), dtype="uint8")
    return Matrix(weight, layout.name, case.given(f"{name}.scales", words.reshape(len(codes), -1)))


def declare(case, name, *arguments, **options):
    case.graph.storage.quantized[f"net.{name}"] = (random_matrix(case, f"net.{name}", *arguments, **options),)


def take_48_columns(monkeypatch):
    """Gives every matmul a tile whose columns and warps are no powers of two."""

    def tile(target, dtype, matmul):
        return MatmulTile(power_of_two(matmul.rows), 48, 128, warps=3 * matmul.slices, stages=2)

    monkeypatch.setattr(tiles, "matmul_tile", tile)
