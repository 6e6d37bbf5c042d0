"""Drafts go through quantized layers and a quantized head, by default on a GPU, and answers do not."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import recipec
from recipec.codegen.build import build_kernels
from recipec.compiler.check import check_recipe
from recipec.compiler.driver import compile_recipe
from recipec.compiler.passes.held_weights import previewed
from recipec.compiler.passes.programs import finish, trace_some
from recipec.compiler.recipe import open_recipe
from recipec.compiler.resolve import resolve
from recipec.compiler.weights.formats import quantizer
from recipec.ops.matmul import pairs
from recipec.runtime.bundle import Bundle
from recipec.runtime.bundle.validate import validate_bundle
from recipec.runtime.messages import Sampling
from recipec.schema.errors import CheckpointError, RecipeError
from tests.support.checkpoints import TINY_CONFIG, write_recipe
from tests.support.deepseek import CHECKPOINT as DEEPSEEK
from tests.support.drafters import layouts
from tests.support.drafters.make_golden import GOLDEN
from tests.support.engines import DEVICES, build, emitted_logits, generate, started
from tests.support.front_end import QUIET
from tests.support.quantized import mxfp8_values, nvfp4_values, quantized_pair
from tests.support.qwen import TEXT_CONFIGS, tiny_qwen
from tests.support.scripted import watch_drafts

PROMPT = list(range(5, 17))
SMALL = {"widths": [1, 3], "capacities": {"concurrency": 1, "context": 64, "prefill": [64]}}
OUTSIDE = """from recipec.extend import Drafter
class Borrowing(Drafter):
    def step(self, net, state, token, depth): return state, net.linear(net.add(state, token), {"fc": state.width})
class Owning(Borrowing):
    def head(self, depth): return "head"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    tiny_qwen(folder / "tied", "qwen3_5", vocab_size=273)  # so that the second of two ranks has padding
    tiny_qwen(folder / "streams", "qwen4_exp")
    layouts.as_deepspec_dspark(layouts.copied("dspark", folder))  # which stores a copy of the target's head
    (folder / "outside.py").write_text(OUTSIDE)
    return folder


def outside(name):
    return {"implementation": f"outside.py:{name}", "weights": "random", "config": {"any": 1}}


def heads_in(ops):
    matmuls = ((op.phase, op.reads["weight"]) for op in ops if op.name == "linear")
    return {(phase, weight) for phase, weight in matmuls if weight.endswith(("head", "embedding"))}


def heads_read(bundle):
    return heads_in(op for entry in bundle.manifest.catalog for op in bundle.program(entry).ops)


def twin_of(checkpoint, folder, head):
    """A model whose head is untied, and holds the values of the packed one."""
    twin = shutil.copytree(checkpoint, folder / "twin")
    tensors, name = load_file(twin / "model.safetensors"), "lm_head.weight"
    values = tensors.get(name, tensors.get("model.language_model.embed_tokens.weight")).float()
    if head == "fp8":
        tensors[name] = mxfp8_values(*quantizer.mxfp8(values)[:2])
    else:
        factor = quantizer.nvfp4_factor(float(values.abs().max()))
        tensors[name] = nvfp4_values(*quantizer.nvfp4(values, factor)[:2], lambda row: float(factor))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "changed")
    (folder / "changed").replace(twin / "model.safetensors")
    return {"checkpoint": twin, "config": {"tie_word_embeddings": False}}


@pytest.mark.slow(but=["outside-cpu"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "drafter", "head"),
    [
        ("tied", {}, "nvfp4"),
        ("streams", {}, "fp8"),
        (layouts.TARGET, {"checkpoint": GOLDEN / "dspark"}, "fp8"),
        (layouts.TARGET, outside("Borrowing"), "nvfp4"),
    ],
    ids=["tied-mtp", "untied-mtp", "stand-alone", "outside"],
)
def test_drafts_are_those_of_the_dequantized_head_and_text_is_unchanged(folder, tmp_path, device, model, drafter, head):
    def drafts_and_texts(target, speaks=True, **key):
        bundle = build(folder, device, model=target | {"dtype": "float32"}, drafter=drafter | key, **SMALL)
        with recipec.load(bundle.folder, device=device, adaptive=False) as engine:
            policies = ({"temperature": 0}, {"seed": 1}) if speaks else ()
            answers = [engine.generate(PROMPT, max_tokens=5, ignore_eos=True, **policy) for policy in policies]
            return engine.draft_logits(PROMPT, [7]), [answer.token_ids for answer in answers]

    drafts, texts = drafts_and_texts({"checkpoint": model}, head=head)
    plain_drafts, plain_texts = drafts_and_texts({"checkpoint": model})
    expected, _ = drafts_and_texts(twin_of(folder / model, tmp_path, head), speaks=False)
    assert texts == plain_texts
    np.testing.assert_allclose(drafts, expected, atol=2e-4, rtol=0)
    assert np.abs(drafts - plain_drafts).max() > 2e-3


def test_two_ranks_draft_alike(folder):
    seen = []
    for ranks in (1, 2):
        bundle = build(folder, "cpu", model="tied", drafter={"head": "nvfp4"}, parallel={"tensor": ranks}, **SMALL)
        with started(bundle, one_process=ranks > 1) as engine:
            rounds = watch_drafts(engine, bundle)
            generate(engine, [(PROMPT, Sampling(seed=1, max_tokens=4, ignore_eos=True))])
        seen.append(rounds[0])
    assert heads_read(bundle) == {("draft", "target.draft_head"), ("verify", "target.embedding")}
    np.testing.assert_allclose(*seen, atol=2e-4, rtol=0)


def test_check_counts_the_copy_that_random_weights_fill(folder):
    model = {"weights": "random", "config": TEXT_CONFIGS["qwen3_5"] | {"model_type": "qwen3_5", "vocab_size": 512}}
    bundle = build(folder, "cpu", model=model, drafter={"head": "fp8"}, **SMALL)
    packed, plain = (
        check_recipe(folder / "recipe.yaml", overrides, "cpu").arenas["weights"]
        for overrides in ([], ["drafter.head="])
    )
    assert packed == bundle.manifest.arenas["weights"] == plain + 512 * (64 + 64 // 32)
    with recipec.load(bundle.folder, device="cpu") as engine:
        assert engine.draft_logits(PROMPT).std() == pytest.approx(0.02 * 64**0.5, rel=0.2)


@pytest.mark.parametrize("weights", [True, False])
def test_a_drafters_stored_head_is_quantized_in_place_of_a_copy_with_or_without_weights(folder, tmp_path, weights):
    drafter = {"checkpoint": folder / "drafter", "head": "nvfp4"}
    recipe = write_recipe(tmp_path / "r.yaml", model=layouts.TARGET, drafter=drafter, **SMALL)
    path = compile_recipe(recipe, tmp_path / "bundle", targets=["cpu"], weights=weights, progress=False).path
    assert validate_bundle(path) == []
    assert heads_read(Bundle.open(path)) == {("draft", "drafter.head"), ("verify", "target.head")}
    dtypes = {buffer.name: buffer.dtype for buffer in Bundle.open(path).manifest.buffers}
    assert dtypes["drafter.head"] == "uint8" and "target.draft_head" not in dtypes


def round_of(recipe, changes, target="sm_90"):
    resolved = resolve(open_recipe(recipe, [*changes, "widths=1, 2", "capacities.concurrency=1"]), (target,), QUIET)
    entries = [entry for entry in resolved.spec.catalog if entry.drafts]
    (graph,) = trace_some(resolved.spec, [previewed(opened) for opened in resolved.models], entries)[1].values()
    return graph


def test_deepseeks_own_dspark_drafts_through_it():
    graph = round_of(DEEPSEEK, ["drafter.head=fp8"])
    assert heads_in(graph.ops) == {("draft", "target.draft_head"), ("verify", "target.head")}


def test_qwen38s_draft_head_compiles_for_sm_90():
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    changes = ["drafter.head=nvfp4", "model.config.num_hidden_layers=4"]
    sources = {"sm_90": {}}
    program = finish("round", round_of("qwen3.8-flash-random", changes), sources)
    launches = [own for own in program.launches["sm_90"] if "target.draft_head" in program.ops[own.op].reads.values()]
    kernels = {launch.kernel: sources["sm_90"][launch.kernel] for launch in launches}
    cuda, _ = build_kernels({"sm_90": kernels}, lambda done, total: None)
    assert [name.partition("-")[0] for name in cuda["sm_90"].kernels] == ["linear"]


NARROW = {"weights": "random", "config": TEXT_CONFIGS["qwen3_5"] | {"model_type": "qwen3_5", "hidden_size": 48}}
RANDOM_LLAMA = {"weights": "random", "config": TINY_CONFIG | {"model_type": "llama"}}


@pytest.mark.parametrize(
    ("model", "drafter", "message"),
    [
        ("tied", {"head": "q4_k"}, 'drafter.head is "q4_k"; use fp8, nvfp4, int4 or none'),
        ("tied", {"kind": "none"}, "drafter.head is fp8, but kind none reads no head"),
        (layouts.TARGET, {}, "drafter.head is fp8, but kind copy reads no head"),
        (layouts.TARGET, {"quantize": "fp8"}, "drafter.quantize is fp8, but kind copy has no weights"),
        (NARROW, {}, "needs a multiple of 32 columns, and hidden_size is 48"),
    ],
)
def test_the_key_is_refused_where_it_would_do_nothing(folder, model, drafter, message):
    with pytest.raises((RecipeError, CheckpointError), match=message):
        build(folder, "cpu", model=model, drafter={"head": "fp8"} | drafter, **SMALL)


def layouts_read(folder, changes=(), target="sm_90", **recipe):
    """Of the matmuls in a round's draft phase, but for routers: those of heads, and of layers that FP8 can hold."""
    heads, layers = set(), set()
    graph = round_of(write_recipe(folder / "default.yaml", **recipe), changes, target)
    for op in (part for whole in graph.ops for part in pairs.parts_of(whole)):
        weight, layout = op.reads.get("weight", ""), op.attributes.get("layout", "plain").removesuffix("/interleaved")
        multiplies = op.name in ("linear", "linear_pair") or ("experts" in op.attributes and weight)
        if multiplies and op.phase == "verify":
            assert layout == "plain"
        elif op.name == "linear" and weight.endswith(("head", "embedding")):
            heads.add(layout)
        elif multiplies and not weight.endswith("router") and graph[op.reads["x"]].shape[1] % 32 == 0:
            layers.add(layout)
    return heads, layers


MOE = {"weights": "random", "config": TEXT_CONFIGS["qwen3_5_moe"] | {"model_type": "qwen3_5_moe"}}
TIED_LLAMA = RANDOM_LLAMA | {"config": RANDOM_LLAMA["config"] | {"tie_word_embeddings": True}}


@pytest.mark.parametrize(
    ("model", "drafter", "changes"),
    [
        ("tied", {}, []),
        (MOE, {"kind": "mtp"}, []),
        (RANDOM_LLAMA, TIED_LLAMA, ["parallel.tensor=2"]),
        (layouts.TARGET, {"checkpoint": GOLDEN / "eagle3-llama"}, []),
        (layouts.TARGET, {"checkpoint": GOLDEN / "eagle3-qwen3"}, []),
        (layouts.TARGET, {"checkpoint": GOLDEN / "dflash"}, []),
        (layouts.TARGET, outside("Owning"), []),
    ],
    ids=["mtp", "experts", "tied-model", "reduced-head", "stored-head", "block", "outside"],
)
def test_a_gpu_drafts_with_quantized_weights_by_default(folder, model, drafter, changes):
    assert layouts_read(folder, changes, model=model, drafter=drafter) == ({"nvfp4"}, {"mxfp8"})


@pytest.mark.parametrize(
    ("changes", "target", "head", "layers"),
    [
        ([], "cpu", "plain", "plain"),
        (["model.dtype=float32"], "sm_90", "plain", "plain"),
        (["drafter.head=none", "drafter.quantize=nvfp4"], "sm_80", "plain", "nvfp4"),
        (["drafter.quantize=none"], "sm_89", "nvfp4", "plain"),
    ],
)
def test_the_device_and_the_recipe_have_their_say(folder, changes, target, head, layers):
    assert layouts_read(folder, changes, target, model="tied") == ({head}, {layers})


def test_the_default_passes_over_what_its_format_cannot_hold(folder):
    model = NARROW | {"config": NARROW["config"] | {"hidden_size": 40}}
    assert layouts_read(folder, model=model, drafter="mtp") == ({"plain"}, {"mxfp8"})


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_quantized_drafts_leave_the_targets_logits_as_they_are(folder, device):
    results = []
    for form in ("none", "nvfp4" if device == "cpu" else None):
        bundle = build(folder, device, model="tied", drafter={"quantize": form, "head": form}, **SMALL)
        with started(bundle) as engine:
            drafts = watch_drafts(engine, bundle)
            _, [logits] = emitted_logits(engine, bundle, [(PROMPT, Sampling(seed=1, max_tokens=9, ignore_eos=True))])
        results.append((logits, drafts[0][0]))
    (plain, plain_drafts), (found, drafts) = results
    np.testing.assert_allclose(found, plain, atol=2e-4 * (device == "cpu"), rtol=0)
    assert 0.8 < np.corrcoef(drafts, plain_drafts)[0, 1] < 0.9999


def test_a_head_that_is_stored_packed_is_not_copied(folder, tmp_path):
    packed, _ = quantized_pair(folder / "streams", tmp_path, {"lm_head": "mxfp8"})
    graph = round_of(write_recipe(tmp_path / "r.yaml", model=packed), [])
    assert heads_in(graph.ops) == {("draft", "target.head"), ("verify", "target.head")}
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is MXFP8, so drafts .*; remove drafter\.head"):
        build(tmp_path, "cpu", model=packed, drafter={"head": "nvfp4"}, **SMALL)


def test_a_tied_head_that_is_stored_packed_keeps_its_format(folder, tmp_path):
    packed, _ = quantized_pair(folder / "tied", tmp_path, {"embed_tokens": "mxfp8"})
    bundle = build(tmp_path, "cpu", model=packed, drafter={"head": "nvfp4"}, **SMALL)
    buffers = {buffer.name: (buffer.dtype, buffer.shape) for buffer in bundle.manifest.buffers}
    assert buffers["target.embedding"] == ("float32", (273, 64))
    assert buffers["target.draft_head"] == ("uint8", (273, 64))
