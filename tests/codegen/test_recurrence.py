"""Gated DeltaNet and KDA layers through prompts, rounds and commits, against transformers' layers on a whole text."""

from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedDeltaNet

from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers.recurrence import DeltaLayers, DeltaShape
from recipec.schema import records
from recipec.schema.records import MAX_WIDTH, Order, Request
from tests.support.kernels.rig import BFLOAT16_BACKENDS, TORCH, Case, assert_agree
from tests.support.kernels.rows import CONTEXT, as_stored, keep, kept_rows, packed, rows_at

TINY = DeltaShape(2, 6, 16, 16, 4, "sigmoid")
SMALLEST = DeltaShape(1, 2, 16, 16, 4, "sigmoid")
AWKWARD = DeltaShape(2, 2, 40, 72, 3, "silu")  # padded, with two slices of keys and several blocks of values
REAL = DeltaShape(16, 48, 128, 128, 4, "sigmoid")
REAL_SILU = DeltaShape(16, 32, 128, 128, 4, "silu")
KDA = DeltaShape(2, 2, 16, 16, 4, "sigmoid", floor=-5.0)
AWKWARD_KDA = DeltaShape(1, 1, 40, 40, 3, "sigmoid", floor=-10.0)
REAL_KDA = DeltaShape(16, 16, 128, 128, 4, "sigmoid", floor=-5.0)  # a rank's heads of four
HIDDEN = 24
EPS = 1e-6


def prompt(width):
    return Lanes(1, width, prompt=True)


def reference_layer(shape):
    if shape.floor:
        sizes = {"num_heads": shape.key_heads, "head_dim": shape.key_size, "short_conv_kernel_size": shape.taps}
        sizes["gate_lower_bound"] = shape.floor
        config = transformers.Glm5NextTextConfig(hidden_size=HIDDEN, rms_norm_eps=EPS, linear_attn_config=sizes)
        layer = Glm5NextTextLinearAttention(config, 0)
        layer.o_proj = torch.nn.Identity()
        return layer.requires_grad_(False)
    sizes = {
        "hidden_size": HIDDEN,
        "linear_num_key_heads": shape.key_heads,
        "linear_num_value_heads": shape.value_heads,
        "linear_key_head_dim": shape.key_size,
        "linear_value_head_dim": shape.value_size,
        "linear_conv_kernel_dim": shape.taps,
        "rms_norm_eps": EPS,
    }
    if shape.gate == "silu":
        layer = Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(**sizes), 0)
    else:
        layer = Qwen4ExpTextGatedDeltaNet(transformers.Qwen4ExpTextConfig(output_gate_type="sigmoid", **sizes), 0)
    layer.out_proj = torch.nn.Identity()
    return layer.requires_grad_(False)


class Stack:
    """Layers that each project their own text. Their state starts as poison, in the slots and one spare for each."""

    def __init__(self, backend, shape, slots, layers=1, checkpoints=False):
        case = self.case = Case(backend)
        self.shape, self.slots, self.checkpoints = shape, slots, checkpoints
        self.references = [reference_layer(shape) for _ in range(layers)]
        self.hidden = case.noise(layers, slots, CONTEXT, HIDDEN)
        self.projected, self.outputs, self._steps = [], [], 0
        for index, layer in enumerate(self.references):
            for parameter in layer.parameters():
                parameter.copy_(as_stored(case, case.noise(*parameter.shape, scale=parameter.shape[-1] ** -0.5)))
            forgetting, norm = (layer.forget_gate, layer.o_norm) if shape.floor else (layer, layer.norm)
            norm.weight += 1
            if shape.floor:  # here and below, from a long memory to a short one
                forgetting.dt_bias.view(shape.key_heads, -1).copy_(torch.linspace(-8, 3, shape.key_size))
                matmuls = (layer.q_proj, layer.k_proj, layer.v_proj, layer.g_a_proj, forgetting.f_a_proj, layer.b_proj)
                case.given(f"net.{index}.gates", torch.cat([layer.g_b_proj.weight, forgetting.f_b_proj.weight]))
            else:
                layer.A_log.copy_(torch.linspace(-5, 0, shape.value_heads))
                matmuls = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
            self.projected.append(torch.cat([matmul(self.hidden[index]) for matmul in matmuls], dim=-1))
            case.given(f"net.{index}.conv", layer.conv1d.weight[:, 0])
            vectors = {"a_log": forgetting.A_log, "dt_bias": forgetting.dt_bias, "delta_norm": norm.weight}
            for name, values in vectors.items():
                case.given(f"net.{index}.{name}", values, dtype="float32")
        self.matrices = torch.full((2 * slots, layers, shape.value_heads, shape.value_size, shape.key_size), torch.nan)
        self.inputs = torch.full((2 * slots, layers, shape.taps - 1 + MAX_WIDTH, shape.channels), torch.nan)
        self.state = case.given("net.delta_matrices", self.matrices, "recurrent", "float32")
        case.given("net.delta_inputs", self.inputs, "recurrent")
        case.given(records.TEXT, torch.zeros(slots, CONTEXT, dtype=torch.int32), "slots")

    def invent_history(self, *slots):
        for slot in slots:
            for held in (self.matrices, self.inputs):
                held[slot] = self.case.noise(*held.shape[1:], scale=0.5)

    def step(self, layout, lanes, without_spare=()):
        """A lane is None, or (slot, position, rows, rows that stay). The spare of slot s is block `slots` + s."""
        case, name = self.case, f"step{self._steps}"
        self._steps += 1
        case.graph.commits.clear()
        net, spans = rows_at(case, name, layout, lanes)
        delta = DeltaLayers(net, self.shape, len(self.references), EPS, self.checkpoints)
        for index, texts in enumerate(self.projected):
            x = case.given(f"{name}.{index}.x", packed(case, texts, lanes, net.rows.capacity))
            self.outputs.append((index, keep(case, delta(net.within(str(index)), x)), *kept_rows(lanes)))
        request = torch.zeros(self.slots, Request.SIZE, dtype=torch.int32)
        orders = torch.zeros(len(lanes), Order.SIZE, dtype=torch.int32)
        for order, lane in zip(orders, lanes, strict=True):
            if lane:
                slot, position, _, kept = lane
                request[slot, Request.CONSUMED] = position + kept
                order[Order.SPARE] = 0 if slot in without_spare else self.slots + slot
        for commit in case.graph.commits.values():  # each step has records of its own
            case.graph.buffers[records.REQUEST] = case.given(f"{name}.request", request, "slots")
            case.graph.buffers[records.ORDERS] = case.given(f"{name}.orders", orders)
            commit(spans)
            del case.graph.buffers[records.REQUEST], case.graph.buffers[records.ORDERS]

    def assert_matches_transformers(self, view):
        expected = [layer(hidden) for layer, hidden in zip(self.references, self.hidden, strict=True)]
        for index, out, rows, places in self.outputs:
            assert_agree(view(out)[rows], expected[index][places], "float32", out.name)


@pytest.mark.parametrize("shape", [TINY, replace(TINY, gate="silu"), AWKWARD, KDA])
def test_prompts_match_transformers_however_they_are_cut(shape):
    stack = Stack(TORCH, shape, slots=3, layers=2)
    stack.step((prompt(256),), [(0, 0, 200, 200)])
    stack.step((prompt(64),), [(1, 0, 2, 2)])
    stack.step((Lanes(3, 1), prompt(128)), [(2, 0, 1, 1), None, (0, 200, 1, 1), (1, 2, 128, 128)])
    stack.step((Lanes(1, 1), prompt(128)), [(1, 130, 1, 1), (0, 201, 65, 65)])
    stack.assert_matches_transformers(stack.case.run_torch())


@pytest.mark.parametrize("checkpoints", [False, True])
def test_rounds_match_transformers_after_every_accepted_count(checkpoints):
    stack = Stack(TORCH, TINY, slots=2, layers=2, checkpoints=checkpoints)
    stack.step((prompt(64),), [(0, 0, 50, 50)])
    position = 0
    for kept in range(1, MAX_WIDTH + 1):
        stack.step((Lanes(3, MAX_WIDTH),), [(1, position, kept, kept), None, (0, 50 + position, MAX_WIDTH, kept)])
        position += kept
    stack.step((Lanes(2, 1),), [(0, 50 + position, 1, 1), (1, position, 1, 1)])
    stack.assert_matches_transformers(stack.case.run_torch())


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("start", "kept", "has_spare", "saved"),
    [
        (60, 7, True, True),
        (60, 4, True, True),
        (63, 1, True, True),
        (60, 3, True, False),
        (64, 8, True, False),
        (60, 7, False, False),
    ],
)
def test_the_spare_gets_the_matrices_at_a_page_boundary(checkpoints, start, kept, has_spare, saved):
    stack = Stack(TORCH, SMALLEST, slots=2, checkpoints=checkpoints)
    stack.projected[0][0] = stack.projected[0][1]
    stack.step((prompt(64),), [(0, 0, 64, 64)])
    stack.step((prompt(64),), [(1, 0, start, start)])
    stack.step((Lanes(1, MAX_WIDTH),), [(1, start, MAX_WIDTH, kept)], without_spare=() if has_spare else (1,))
    at_boundary, after, _, spare = stack.case.run_torch()(stack.state)
    assert torch.allclose(after, at_boundary, atol=1e-5) == (start + kept == 64)
    assert_agree(spare, at_boundary if saved else torch.full_like(spare, torch.nan), "float32", "spare")


def test_chunks_agree_with_steps_on_repeated_keys_and_after_strong_decay():
    stack = Stack(TORCH, SMALLEST, slots=2)
    text = stack.projected[0][0]
    text[:, :32] = text[0, :32]
    text[:20:3, -2:] = 1e5
    stack.projected[0][1] = text
    stack.step((prompt(64),), [(0, 0, 64, 64)])
    for position in range(0, 64, MAX_WIDTH):
        stack.step((Lanes(1, MAX_WIDTH),), [(1, position, MAX_WIDTH, MAX_WIDTH)])
    view = stack.case.run_torch()
    chunked, *stepped = (view(out) for _, out, _, _ in stack.outputs)
    assert_agree(chunked, torch.cat(stepped), "float32", "outputs")
    assert_agree(view(stack.state)[0], view(stack.state)[1], "float32", "matrices")


def skip_if_real(backend, shape):
    if shape.key_size >= 128 and backend[0] != "gpu":
        pytest.skip("too large for the interpreter")


@pytest.mark.slow(but=["interpreter-shape2"])
@pytest.mark.gpu_tier("gpu-bfloat16-shape0", "gpu-bfloat16-shape5")
@pytest.mark.parametrize("shape", [SMALLEST, AWKWARD, KDA, AWKWARD_KDA, REAL, REAL_SILU, REAL_KDA])
def test_prompt_kernels(backend, shape):
    skip_if_real(backend, shape)
    stack = Stack(backend, shape, slots=2)
    stack.projected[0][1, 10:30:3, -shape.value_heads :] = 1e5  # strong decay
    stack.step((prompt(64),), [(1, 0, 5, 5)])
    rows = 300 if backend[0] == "gpu" else 70
    stack.step((Lanes(2, 1), prompt(rows + 58)), [None, (0, 0, 1, 1), (1, 5, rows, rows)])
    assert stack.case.check()(stack.state)[:2].isfinite().all()


@pytest.mark.slow(but=["emulated-silu"])
@pytest.mark.parametrize("gate", ["silu", "sigmoid"])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_the_scan_of_whole_heads_on_repeated_keys_and_after_strong_decay(backend, gate):
    stack = Stack(backend, DeltaShape(1, 2, 128, 128, 4, gate), slots=1)
    text = stack.projected[0][0]
    text[100:200, :256] = text[100, :256].clone()
    text[10:30:3, -2:] = 1e5
    stack.step((prompt(320),), [(0, 0, 5, 5)])
    stack.step((prompt(320),), [(0, 5, 300, 300)])
    assert stack.case.check()(stack.state)[0].isfinite().all()


@pytest.mark.slow(but=["emulated-128-100000.0", "emulated-16-1e-05"])
@pytest.mark.parametrize("scale", [1e-5, 1e-2, 1e5])
@pytest.mark.parametrize("size", [16, 128])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_prompt_takes_values_beyond_the_range_of_float16(backend, size, scale):
    """Tiny values lose bits, but only where the norm's eps keeps their outputs tiny too."""
    stack = Stack(backend, DeltaShape(1, 1, size, size, 4, "silu"), slots=1)
    stack.projected[0][..., 2 * size : 3 * size] *= scale
    stack.step((prompt(128),), [(0, 0, 5, 5)])
    stack.step((prompt(128),), [(0, 5, 100, 100)])
    if scale > 1e-3:
        assert stack.case.check()(stack.state)[0].abs().max() > scale / 2
    else:
        views = stack.case.check(kernels_only=True), stack.case.run_torch()
        actual, expected = (view(stack.outputs[1][1])[:100].float() for view in views)
        assert (actual - expected).square().mean().sqrt() < 2**-13  # of an ordinary output, which is about 1


@pytest.mark.slow(but=["interpreter-shape3-1-True"])
@pytest.mark.gpu_tier("gpu-bfloat16-shape0-2-True", "gpu-bfloat16-shape4-2-False")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("shape", "layers"), [(SMALLEST, 2), (AWKWARD, 1), (KDA, 1), (AWKWARD_KDA, 1), (REAL, 2), (REAL_KDA, 1)]
)
def test_round_kernels(backend, shape, layers, checkpoints):
    skip_if_real(backend, shape)
    stack = Stack(backend, shape, slots=3, layers=layers, checkpoints=checkpoints)
    stack.invent_history(0, 2)
    stack.step((Lanes(4, MAX_WIDTH),), [(2, 118, 13, 11), None, (1, 0, 2, 1), (0, 63, 2, 2)], without_spare=(0,))
    filled = stack.case.check()(stack.state).flatten(1).isfinite().all(1)
    assert filled.tolist() == [True, True, True, False, False, True]


@pytest.mark.slow(but=["interpreter-shape1"])
@pytest.mark.gpu_tier("gpu-bfloat16-shape2")
@pytest.mark.parametrize("shape", [SMALLEST, KDA, REAL, REAL_KDA])
def test_steps_replays_and_checkpoints_give_the_same_bits(backend, shape):
    skip_if_real(backend, shape)
    results = []
    for checkpoints, rounds in [(False, [(1, 1)] * 2 + [(8, 8)]), (False, [(3, 1), (16, 9)]), (True, [(11, 10)])]:
        stack, position = Stack(backend, shape, slots=1, checkpoints=checkpoints), 70
        stack.invent_history(0)
        for width, kept in rounds:
            stack.step((Lanes(1, width),), [(0, position, width, kept)])
            position += kept
        view = stack.case.check(kernels_only=True)
        results.append((view(stack.state)[0], torch.cat([view(out)[rows] for _, out, rows, _ in stack.outputs])))
    for matrices, outputs in results[1:]:
        assert torch.equal(matrices, results[0][0])
        assert torch.equal(outputs, results[0][1])
