"""The rule for a matmul's tile, over shapes that no benchmark has, for every GPU."""

import math
import random
from dataclasses import replace

import pytest

from recipec.codegen.tuning import tiles
from recipec.codegen.tuning.matmuls import Matmul, MatmulTile
from recipec.schema.layouts import INT4_BLOCK, LAYOUTS
from recipec.schema.targets import MULTIPROCESSORS, SHARED_KIB

ROWS = (1, 2, 3, 4, 8, 12, 16, 32, 48, 64, 128, 256, 512, 4096)
INT4 = "int4/128/bfloat16"


def blocks(target, matmul):
    tile = tiles.matmul_tile(target, "bfloat16", matmul)
    return math.ceil(matmul.rows / tile.rows) * math.ceil(matmul.outputs / tile.columns)


@pytest.mark.parametrize("target", SHARED_KIB)
def test_any_shape_gets_a_tile_that_fits_and_keeps_its_bits(target):
    draw = random.Random(0)
    for _ in range(2000):
        layout = LAYOUTS[draw.choice([*LAYOUTS, *["plain", "nvfp4", "mxfp4", "mxfp8", "fp8"] * 4])]
        inputs = draw.choice([INT4_BLOCK if layout.integer else 64, 256, 512]) * draw.randint(1, 48)
        experts = draw.choice([(), (), (32, 4, False), (256, 8, False), (256, 8, True)])
        matmul = Matmul(draw.choice(ROWS), 64 * int(2 ** draw.uniform(0, 12)), inputs, layout.name, *experts)
        matmul = replace(matmul, aligned=draw.random() < 0.8, whole_rows=draw.random() < 0.8)
        matmul = replace(matmul, in_fp8=layout.code == "e4m3" and not experts and draw.random() < 0.5)
        tile = tiles.matmul_tile(target, "bfloat16", matmul)
        assert matmul.fits(tile, target) and matmul.suits(tile), (matmul, tile)


@pytest.mark.parametrize("target", [target for target, count in MULTIPROCESSORS.items() if count > 64])
def test_a_narrow_matmul_makes_one_wave_that_fills_over_half_of_the_gpu(target):
    count = MULTIPROCESSORS[target]
    for outputs in range(16 * count, 64 * count, 48):
        assert count / 2 < blocks(target, Matmul(64, outputs, 16384)) <= count, outputs


@pytest.mark.parametrize("layout", [INT4, "nvfp4"])
@pytest.mark.parametrize("rows", [1, 4, 8])
def test_the_blocks_of_a_pipelined_matmul_all_fit_an_h100_at_once(layout, rows):
    for outputs in range(256, 40_000, 256):
        matmul = Matmul(rows, outputs, 5120, layout)
        tile, share = tiles.matmul_tile("sm_90", "bfloat16", matmul), math.ceil(blocks("sm_90", matmul) / 132)
        assert share * tile.stages * matmul.stage_bytes(tile) < SHARED_KIB["sm_90"] * 1024, outputs


def test_a_round_takes_48_columns_where_that_makes_one_wave_and_32_do_not():
    for outputs in range(1024, 8448, 128):
        matmul = Matmul(16, outputs, 16384, INT4)
        wanted = math.ceil(outputs / 48) <= 132 < math.ceil(outputs / 32)
        assert (tiles.matmul_tile("sm_90", "bfloat16", matmul).columns == 48) == wanted, outputs


@pytest.mark.parametrize("target", SHARED_KIB)
@pytest.mark.parametrize("layout", ["plain", "fp8", "mxfp8", "nvfp4", INT4])
def test_a_sliced_weight_is_read_once_for_a_round_and_at_most_four_times_for_more(target, layout):
    for rows in ROWS[: ROWS.index(128) + 1]:
        tile = tiles.matmul_tile(target, "bfloat16", Matmul(rows, 4096, 4096, layout))
        assert math.ceil(rows / tile.rows) <= (1 if rows <= 16 else 4), (rows, tile)


def test_a_prompt_takes_larger_tiles_where_fewer_fill_the_gpu():
    prompt = Matmul(512, 5120, 5120)
    assert blocks("sm_121", prompt) < blocks("sm_120", prompt)  # they have the same shared memory
    for target, count in MULTIPROCESSORS.items():
        assert blocks(target, prompt) / count / math.ceil(blocks(target, prompt) / count) > 0.5, target  # of its waves


@pytest.mark.parametrize(("layout", "rows", "abreast"), [("plain", 4096, 16), (INT4, 4096, 4), (INT4, 1280, 5)])
def test_a_wave_has_more_rows_where_the_weight_is_larger(layout, rows, abreast):
    tile = MatmulTile(128, 256, 64, 8, 4) if layout == "plain" else MatmulTile(256, 128, 128, 8, 3)
    assert tiles.rows_abreast("sm_90", Matmul(rows, 16384, 4096, layout), tile) == abreast
