"""Each family and weight format, at its real widths, against the shared memory of four kinds of GPU.

Every kernel of a long prefill and a wide round is rendered for every GPU. Compiling them all takes half an hour, and
RECIPEC_TEST_FULL=1 asks for it. Otherwise only the deepest kernel of each template with a tensor-core matmul is
compiled, since those stage tiles in shared memory: one of each format for every GPU, and the rest for a GPU in turn.
"""

import re

import pytest

from recipec.codegen.build import build_kernels
from recipec.codegen.lowering import lower
from recipec.compiler.models.registry import ARCHITECTURES
from recipec.compiler.passes.held_weights import previewed
from recipec.compiler.passes.programs import trace_some
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import open_recipe
from recipec.compiler.resolve import resolve
from recipec.schema.layouts import LAYOUTS
from recipec.schema.targets import SHARED_KIB
from tests.support import FULL
from tests.support.compilers import warm_compilers
from tests.support.listings import write_headers

pytest.importorskip("triton", reason="Triton installs on Linux only")

SMALL = ("sm_86", "sm_120", "sm_121")  # these have equally little
TARGETS = (*SMALL, "sm_90")
SHAPES = ["widths=1, 6", "speculative_shapes=", "capacities={concurrency: 1, prefill: 512}"]
LAYERS = "model.config.num_hidden_layers"
SLIDING = ["model.config.sliding_window=1024", "model.config.layer_types=[sliding_attention, full_attention]"]
# By family: its recipe, or the config of a checkpoint in block FP8; changes; and the formats that it stands for.
CASES = {
    "llama": ("llama-8b-random", [f"{LAYERS}=2", "model.kv_cache=fp8", *SLIDING], {"plain"}),
    "phi3": ({"model_type": "phi3", "num_hidden_layers": 1, "sliding_window": 2047}, [], set()),  # heads of 96
    "qwen3": ("qwen3-8b-dspark-random", ["model.quantize=fp8"], {"mxfp8"}),
    "qwen3_moe": ({"model_type": "qwen3_moe", "num_hidden_layers": 2}, [], {"fp8"}),
    "qwen3_5": (
        "qwen3.5-0.8b",
        ["model={checkpoint: , weights: random, quantize: int4}", "model.config.model_type=qwen3_5", f"{LAYERS}=4"],
        {"int4/128/bfloat16"},
    ),
    "qwen4_exp": ("qwen3.8-flash-random", [f"{LAYERS}=4"], {"nvfp4"}),
    "gemma4": ("gemma-4-31b-random", [f"{LAYERS}=2", "model.kv_cache=auto"], set()),
    "gpt_oss": ("gpt-oss-20b-random", [f"{LAYERS}=1"], {"mxfp4"}),
    "glm5_next": ("glm-5.3-flash-random", [f"{LAYERS}=4"], set()),
    "deepseek_v41": ("deepseek-v4.1-flash-random", [], {"mxfp4"}),
}
# These differ from a family above in their configs and tensor names, or join the kernels of two.
ALIKE = {"gemma3", "mistral", "qwen2", "qwen3_next", "qwen3_5_moe"}
ALIKE |= {"ministral3", "mistral3", "smollm3", "qwen4", "qwen4_moe"}


def traced(folder, source, changes):
    if isinstance(source, dict):
        source = write_headers(folder / "model", source, block_fp8=True)
    resolved = resolve(open_recipe(source, [*SHAPES, *changes]), TARGETS, Reporter(False), mtp_only=True)
    entries = [entry for entry in resolved.spec.catalog if entry.kind == "prefill" or entry.drafts]
    return trace_some(resolved.spec, [previewed(opened) for opened in resolved.models], entries)


def test_no_family_or_format_is_left_out():
    assert {*CASES, *ALIKE} == set(ARCHITECTURES.values())
    covered = {LAYOUTS[name].title for _, _, formats in CASES.values() for name in formats}
    assert covered == {own.title for own in LAYOUTS.values()}


def chosen_kernels(storage, graphs, formats, target):
    every, deepest, formats = {}, {}, [LAYOUTS[name].for_matmuls for name in formats]
    for graph in graphs.values():
        lowered = lower(graph.ops, storage.buffers | graph.buffers, storage.sizes, [target])
        every |= lowered.kernels[target]
        for launch in lowered.launches[target]:
            kernel, op = every[launch.kernel], graph.ops[launch.op]
            layout = op.attributes.get("layout", "plain") if re.search("linear$|multiply", kernel.symbol) else None
            if any(word in kernel.text for word in ("tl.dot", "mma")) and layout in (None, *formats):
                known = deepest.setdefault((kernel.symbol, layout), kernel)
                deepest[kernel.symbol, layout] = max(known, kernel, key=lambda own: own.stages * own.warps)
    assert {layout for _, layout in deepest} == {None, *formats}

    matmuls = {layout: kernel for (_, layout), kernel in sorted(deepest.items(), key=str) if layout}
    others = [kernel for _, kernel in sorted(deepest.items(), key=str) if kernel not in matmuls.values()]
    turn = others[:1] if target == "sm_90" else others[SMALL.index(target) :: len(SMALL)]
    sample = {kernel.name: kernel for kernel in [*matmuls.values(), *turn] or others[:1]}
    return every if FULL else sample


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    with warm_compilers(tmp_path_factory):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("compilers")
@pytest.mark.parametrize("family", CASES)
def test_its_kernels_fit_every_gpu(tmp_path, family):
    source, changes, formats = CASES[family]
    storage, graphs = traced(tmp_path, source, changes)
    chosen = {target: chosen_kernels(storage, graphs, formats, target) for target in TARGETS}
    cuda, _ = build_kernels(chosen, lambda done, total: None)
    for target in TARGETS:
        most = max(kernel.shared_bytes for kernel in cuda[target].kernels.values())
        assert 0 < most <= SHARED_KIB[target] * 1024, target


@pytest.mark.slow
def test_a_prompts_queries_fit_beside_a_page_of_the_widest_head(tmp_path):
    """An A100 has room for such a page to be fetched ahead, or for the queries, but not for both."""
    storage, graphs = traced(tmp_path, *CASES["gemma4"][:2])
    graph = next(graph for entry, graph in graphs.items() if entry.kind == "prefill")
    last = [op for op in graph.ops if op.name == "attention"][-1]
    assert last.attributes["prompt"] and storage.buffers[last.reads["cache"]].shape[-1] == 512
    cuda, _ = build_kernels(
        lower([last], storage.buffers | graph.buffers, storage.sizes, ["sm_80"]).kernels, lambda *_: None
    )
    assert max(kernel.shared_bytes for kernel in cuda["sm_80"].kernels.values()) <= SHARED_KIB["sm_80"] * 1024
