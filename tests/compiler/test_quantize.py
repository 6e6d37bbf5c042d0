"""`model.quantize` and `model.lookup_tables`, from a checkpoint and with random weights."""

from typing import get_args

import pytest
import torch

from recipec.compiler.ir.weight_table import QUANTIZED_AS, Part, Quantize
from recipec.compiler.passes.programs import trace_all
from recipec.compiler.weights.formats import contents
from recipec.compiler.weights.formats.registry import FORMATS
from recipec.compiler.weights.formats.segments import choose_segments
from recipec.schema.errors import CheckpointError, RecipeError
from recipec.schema.layouts import LAYOUTS, Layout
from tests.support.checkpoints import write_recipe
from tests.support.front_end import resolved
from tests.support.quantized import E2M1, e4m3, encoded, mxfp8_values, nvfp4_values
from tests.support.qwen import TEXT_CONFIGS
from tests.support.shards import Written, noise, stacked

GATE, UP = Part("gate.weight", (24, 96)), Part("up.weight", (40, 96))


@pytest.mark.parametrize(
    ("quantize", "layout", "grid"), [("fp8", "mxfp8", [e4m3(byte) for byte in range(0x7F)]), ("nvfp4", "nvfp4", E2M1)]
)
def test_each_value_gets_its_nearest_code(tmp_path, monkeypatch, quantize, layout, grid):
    small = torch.randn(UP.shape, generator=torch.Generator().manual_seed(0)) * 1e-6
    tensors = {GATE.name: noise(*GATE.shape).bfloat16(), UP.name: small}
    tensors[GATE.name][3, :32] = 0
    whole = Written(tmp_path, stacked(GATE, UP), tensors, quantize)
    monkeypatch.setattr(contents, "SLICE_BYTES", 30_000)
    (arrays,) = Written(tmp_path, stacked(GATE, UP), tensors, quantize).arrays
    assert whole.layouts == [layout]
    assert all(torch.equal(array, whole.arrays[0][name]) for name, array in arrays.items())

    def decoded(codes):
        if layout == "mxfp8":
            return mxfp8_values(codes, arrays["scales"])
        factors = arrays["factors"].tolist()
        return nvfp4_values(codes, arrays["scales"], lambda row: factors[row // 8])

    values = torch.cat([tensor.float() for tensor in tensors.values()])
    units = decoded(torch.full_like(arrays["weight"], 0x38 if layout == "mxfp8" else 0x22))  # codes for 1
    least = (values.abs()[..., None] - units[..., None] * torch.tensor(grid)).abs().amin(2)
    errors = whole.values - values
    assert (errors.abs() <= least + 1e-6 * values.abs()).all()
    by_largest = (encoded(small, layout)[1] - small).norm()  # each block's largest value sets its scale
    assert errors[24:].norm() <= by_largest * (0.9 if layout == "nvfp4" else 1)


@pytest.mark.parametrize("quantize", get_args(Quantize))
def test_zeros_are_quantized_and_infinities_refused(tmp_path, quantize):
    values = torch.zeros(GATE.shape)
    assert torch.equal(Written(tmp_path, stacked(GATE), {GATE.name: values}, quantize).values, values)
    values[5, 5] = torch.nan
    with pytest.raises(CheckpointError, match=r"gate\.weight holds a value that is infinite or not a number"):
        Written(tmp_path, stacked(GATE), {GATE.name: values}, quantize)


@pytest.mark.parametrize(
    ("quantize", "columns", "expected"),
    [
        ("fp8", 32, {"never": "plain", "as_stored": "plain", "projection": "mxfp8", "bulk": "mxfp8"}),
        ("nvfp4", 32, {"as_stored": "plain", "projection": "mxfp8", "bulk": "nvfp4"}),
        ("nvfp4", 48, {"projection": "plain", "bulk": "nvfp4"}),
        ("nvfp4", 48, {"projection": "nvfp4"}),
        ("nvfp4", 40, {"projection": "plain"}),
        ("int4", 40, {"as_stored": "plain", "projection": QUANTIZED_AS["int4"]}),
    ],
)
def test_what_is_quantized_and_how(quantize, columns, expected):
    table = {quant: stacked(Part("x", (8, columns)), quant=quant) for quant in expected}
    assert {name: segment.layout for name, (segment,) in choose_segments(table, None, quantize).items()} == expected


@pytest.mark.parametrize(("place", "quantize"), [("gpu", "int4"), ("host", "nvfp4")])
def test_a_lookup_table_can_stay_on_the_host(tmp_path, place, quantize):
    config = TEXT_CONFIGS["qwen4_exp"] | {"model_type": "qwen4_exp_text"}
    model = {"weights": "random", "config": config, "quantize": quantize, "lookup_tables": place}
    capacities = {"concurrency": 1, "prefill": [64]}
    recipe = write_recipe(tmp_path / "r.yaml", model=model, drafter="none", capacities=capacities)
    storage, _ = trace_all(resolved(recipe))
    table = {f"target.layers.1.ngrams.table{suffix}" for suffix in ("", ".scales", ".factors")}
    assert table <= storage.buffers.keys()
    on_host = {name for name, buffer in storage.buffers.items() if buffer.arena == "host"}
    assert on_host == (table if place == "host" else set())


def test_a_draft_model_is_quantized_by_its_own_key(llama):
    recipe = write_recipe(llama.parent / "r.yaml", model=llama, drafter={"checkpoint": llama, "quantize": "FP8"})
    spec = resolved(recipe).spec
    assert (spec.target.quantize, spec.drafter.quantize) == (None, "fp8")
    with pytest.raises(RecipeError, match=r'model\.quantize is "q4_k"; use fp8, nvfp4 or int4'):
        resolved(write_recipe(recipe, model={"checkpoint": llama, "quantize": "q4_k"}))


def test_every_layout_has_its_records():
    assert {"plain", *FORMATS} == set(LAYOUTS)
    assert {name for name, own in LAYOUTS.items() if not own.integer} == set(get_args(get_args(Layout)[0]))
    assert all(FORMATS[own].quantizer or LAYOUTS[own].integer for own in map(QUANTIZED_AS.get, get_args(Quantize)))
