"""Sparse attention: its torch ops against transformers, and its kernels against those ops."""

import pytest
import torch

from recipec import ops
from recipec.codegen.tuning import attention_tiles
from recipec.compiler.ir.rows import Lanes
from recipec.compiler.layers import selection
from recipec.compiler.layers.attention import AttentionShape
from recipec.compiler.layers.selection import SelectorShape
from recipec.compiler.passes import fusion
from recipec.compiler.passes.attention_fusion import fuse_attention
from recipec.schema.buffers import PAGE_TOKENS
from tests.support.kernels.attending import EPS, HIDDEN, Layer, projected_by, share_weights
from tests.support.kernels.rig import BFLOAT16_BACKENDS, TORCH, Case, assert_agree, needs_gpu

TINY = AttentionShape(4, 2, 64, gated=True), 16, SelectorShape(16, 32, group=4, budget=8)
TIED = AttentionShape(4, 2, 64, gated=True), 16, SelectorShape(2, 32, group=4, budget=24)
ODD = AttentionShape(3, 1, 24, gated=True), 12, SelectorShape(3, 20, group=4, budget=17)
UNGATED = AttentionShape(2, 2, 16), 16, SelectorShape(1, 16, group=2, budget=5)
REAL = AttentionShape(24, 2, 256, gated=True), 64, SelectorShape(4, 128, group=4, budget=512)


def layer_of(case, geometry, lanes, context, shift=0):
    shape, rotary, selector = geometry
    return Layer(case, shape, rotary, lanes, context, selector, shift)


class Reference:
    """transformers' layer, with the weights of ours."""

    def __init__(self, layer):
        from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

        shape, selector = layer.shape, layer.selector
        self.layer, self.modeling = layer, modeling
        self.config = modeling.Qwen4ExpTextConfig(
            hidden_size=HIDDEN,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            indexer_n_heads=selector.heads,
            indexer_kv_heads=1,
            indexer_head_dim=selector.head_size,
            indexer_compress_ratio=selector.group,
            indexer_budget=selector.group * selector.budget,
            rms_norm_eps=EPS,
            rope_parameters={
                "rope_type": "default",
                "rope_theta": 10000,
                "partial_rotary_factor": 0.25,
                "mrope_section": [3, 3, 2],
            },
            attn_implementation="eager",
        )
        torch.manual_seed(0)
        self.module = share_weights(layer, modeling.Qwen4ExpTextAttention(self.config, 0))

    def __call__(self, x):
        positions = torch.arange(len(x)).expand(3, 1, -1)
        rope = self.modeling.Qwen4ExpTextRotaryEmbedding(self.config)(x, positions)
        mask = self.modeling.create_compression_mask(
            config=self.config, inputs_embeds=x[None], attention_mask=None, cache=None
        )
        return self.module(x[None], rope, mask)[0][0]

    def stored(self, x):
        """Projected rows by their POSITION."""
        return torch.cat([self.layer.poison(self.layer.shift), projected_by(self.module, x)])


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("geometry", [TINY, TIED], ids=["tiny", "tied"])
def test_ops_match_transformers_across_cuts_and_rejections(monkeypatch, geometry, shift):
    case = Case(TORCH)
    layer = layer_of(case, geometry, lanes=2, context=192, shift=shift)
    reference, ties = Reference(layer), []

    def lower_groups_first(scores, budget):  # transformers leaves the order of ties open
        values, groups = scores.sort(descending=True, stable=True)
        ties.append(int((values[..., budget] == 0).logical_and(values[..., budget - 1] == 0).sum()))
        return groups.masked_fill(values == -torch.inf, -1)[..., :budget]

    if geometry is TIED:
        monkeypatch.setattr(reference.modeling, "select_topk_indices", lower_groups_first)
    monkeypatch.setattr(selection, "_SCORE_BYTES", 0)
    monkeypatch.setattr(ops.attention.selection, "_ROWS_AT_ONCE", 50)
    texts = case.noise(2, 160, HIDDEN)
    expected = [torch.cat([torch.zeros(shift, 256), reference(x)]) for x in texts]
    assert geometry is TINY or sum(ties)
    stored = [reference.stored(x) for x in texts]

    mixed, rounds = (Lanes(1, 1), Lanes(1, 128, prompt=True)), (Lanes(2, 8),)
    script = [(mixed, [(1, 0), (length, 0)]) for length in (1, 1, 3, 21, 100)]  # (rows kept, rows rejected)
    script += [(rounds, [(8, 0), (kept, 8 - kept)]) for kept in (1, 3, 1, 8, 2, 5, 1)]
    script += [(rounds, [(kept, 7 - kept), None]) for kept in (1, 2, 1, 4, 3)]
    consumed, checks = [0, 0], []
    for layout, lengths in script:
        work, wanted, first = [None, None], [], 0
        for lane, (kept, rejected) in ((lane, pair) for lane, pair in enumerate(lengths) if pair):
            own = slice(consumed[lane], consumed[lane] + kept)
            work[lane] = own.start, torch.cat([stored[lane][own], case.noise(rejected, layer.columns)])
            wanted.append((slice(first, first + kept), expected[lane][own]))
            first, consumed[lane] = first + kept + rejected, own.stop
        checks.append((layer.kept(layout, work), wanted))
    view = layer.case.run_torch()
    for out, wanted in checks:
        for rows, values in wanted:
            assert_agree(view(out)[rows], values, "float32", out.name)


def test_a_reused_selection_keeps_its_groups_and_sees_all_that_follows():
    case = Case(TORCH)
    layer = layer_of(case, TINY, lanes=2, context=128, shift=1)
    reference, x, first = Reference(layer), case.noise(80, HIDDEN), 70

    def reuse_choice(module, arguments, indices):
        indices = torch.nn.functional.pad(indices, (0, 16), value=-1)
        for row in range(first + 1, len(x)):
            seen = torch.cat([indices[0, first, :32], torch.arange((first + 1) // 4 * 4, row + 1)])
            indices[0, row] = torch.nn.functional.pad(seen, (0, indices.shape[2] - len(seen)), value=-1)
        return indices

    reference.module.indexer.register_forward_hook(reuse_choice)
    expected, stored = reference(x), reference.stored(x)
    layer.step((Lanes(1, 1), Lanes(1, 128, prompt=True)), [None, (0, stored[: first + 1])])
    outputs = {}
    for row in range(first, first + 7):
        other = (0, case.noise(1, layer.columns)) if row == first else None  # it drops out, which moves our row
        outputs[row] = layer.kept((Lanes(2, 1),), [other, (row + 1, stored[row + 1, None])], reuse=row > first)
    view = layer.case.run_torch()
    for row, out in outputs.items():
        assert_agree(view(out)[int(row == first)], expected[row], "float32", f"row {row}")


def test_absorbing_only_stores_and_a_full_page_is_final():
    case = Case(TORCH)
    layer = layer_of(case, TINY, lanes=1, context=128, shift=1)
    layer.step((Lanes(1, 64, prompt=True),), [(0, case.noise(PAGE_TOKENS, layer.columns))])
    fusion.drop_unused(case.graph)
    assert [op.name for op in case.graph.ops] == ["pack_rows", "rope_angles", "compress_keys", "rope_store"]
    full, following = layer.case.run_torch()(case.graph["net.compressed_keys"])[layer.table[0]]
    assert full[1:].isfinite().all() and full[0].isnan().all() and following.isnan().all()


@pytest.mark.slow(but=["interpreter-geometry1-1-layout1-lanes1"])
@pytest.mark.gpu_tier("gpu-bfloat16-geometry0-*", "gpu-bfloat16-geometry1-*")
@pytest.mark.parametrize(
    ("geometry", "shift", "layout", "lanes"),
    [
        (TINY, 0, (Lanes(3, 8),), [(33, 4), None, (262, 2)]),  # rows on both sides of the budget
        (ODD, 1, (Lanes(2, 4),), [(0, 2), (126, 4)]),
        (ODD, 0, (Lanes(1, 1), Lanes(1, 64, prompt=True)), [(99, 1), (61, 14)]),  # the ring wraps
        (UNGATED, 1, (Lanes(1, 64, prompt=True),), [(0, 15)]),
        (REAL, 0, (Lanes(4, 8),), [(2047, 8), None, (0, 3), (70001, 8)]),
        (REAL, 1, (Lanes(2, 1),), [(0, 1), (9000, 1)]),
        (REAL, 0, (Lanes(1, 1), Lanes(1, 512, prompt=True)), [(5000, 1), (1801, 500)]),
    ],
)
def test_kernels(backend, geometry, shift, layout, lanes):
    case = Case(backend)
    needs_gpu(case, geometry is REAL)
    layer = layer_of(case, geometry, len(lanes), max(sum(lane) for lane in lanes if lane), shift)
    layer.check_kernels(layout, lanes)


@pytest.mark.parametrize("geometry", [ODD, REAL], ids=["odd", "real"])
def test_kernels_reuse_a_selection_by_lane(backend, geometry):
    case = Case(backend)
    needs_gpu(case, geometry is REAL)
    starts = [5, 8 * geometry[2].budget + 3, 70]
    layer = layer_of(case, geometry, 3, max(starts) + 9, shift=1)
    layer.invent_history(starts)
    first, later = (
        [(start + step, case.noise(rows, layer.columns)) for start in starts] for step, rows in ((0, 1), (1, 2))
    )
    layer.step((Lanes(3, 1),), [*first[:2], None])
    layer.step((Lanes(3, 2),), [None, later[1], (starts[2], later[2][1])], reuse=True)
    fuse_attention(case.graph)
    case.check()


@pytest.mark.slow(but=["emulated-False"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_round_merges_its_own_kv_splits(backend, fp8, monkeypatch):
    """Of two splits, one takes a second page's worth of entries."""
    monkeypatch.setattr(attention_tiles, "_CHOSEN_SPLITS", 2)
    selector = SelectorShape(2, 32, group=4, budget=36)
    layer = Layer(Case(backend), TINY[0], 16, 3, 264, selector, shift=1, fp8=fp8)
    layer.check_kernels((Lanes(3, 2),), [(0, 2), None, (262, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BFLOAT16_BACKENDS)
def test_a_round_in_one_launch_reuses_a_selection(backend):
    test_kernels_reuse_a_selection_by_lane(backend, TINY)


@pytest.mark.parametrize(("groups", "budget"), [(4500, 37), (65536, 512)])
def test_choice_is_exact_on_awkward_scores(backend, groups, budget):
    case = Case(backend)
    needs_gpu(case, groups > 5000)
    noise = case.noise(groups)
    scores = torch.stack(
        [
            noise,
            -noise.abs() - 1,
            (noise - 3).relu() * noise.sign(),  # the cut is a tie of both zeros
            (noise * 2).round(),
            1 + (noise * 2).round() * 2**-23,
            torch.where(noise > 3, noise, torch.nan),
            torch.where(noise > 0, torch.inf, -torch.nan),
            torch.where(noise > 3, torch.nan, -torch.inf),
        ]
    )
    chosen = case.graph.result("chosen", (len(scores), budget), "int32")
    case.graph.emit(
        ops.attention.selection.choose_groups,
        scores=case.given("scores", scores[None], dtype="float32"),
        lanes=case.given("lanes", [[0, 0, len(scores), groups - len(scores)]]),
        chosen=chosen,
        group=1,
        shift=0,
        first_lane=0,
        batch=1,
        skipped=0,
    )
    for row, (values, actual) in enumerate(zip(scores.tolist(), case.check()(chosen).tolist(), strict=True)):
        ranks = [-value if value == value else torch.inf for value in values[: groups - len(scores) + row + 1]]
        assert actual == sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:budget])
