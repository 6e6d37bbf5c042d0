"""Every op of real programs, checked while the engine serves requests that fill, pad and cross pages."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from recipec.compiler.driver import compile_recipe
from recipec.ops import OPS
from recipec.runtime.bundle import Bundle
from recipec.runtime.devices import local_target, open_device
from recipec.runtime.devices.cpu import CpuDevice
from recipec.runtime.engine import loader
from recipec.runtime.engine.core import Engine
from recipec.runtime.messages import Options, Sampling
from tests.support import EMULATED, FULL
from tests.support.checkpoints import tiny_checkpoint, write_recipe
from tests.support.deepseek import CHECKPOINT
from tests.support.engines import Forbidding, generate
from tests.support.glm import tiny_glm
from tests.support.kernels.interpreter import INTERPRETED
from tests.support.kernels.rig import Lockstep, interpreting_device
from tests.support.qwen import tiny_qwen38


def ops_of(*modules):
    return {name for name, op in OPS.items() if op.function.__module__.rpartition(".")[2] in modules}


HYBRID = ops_of("moe", "latents", "ngrams", "delta", "rings", "selection", "group_keys", "hyperconnections")
HYBRID |= {"linear_by_head", "linear_pair"}
WINDOWS = ops_of("windows") | {"score_blocks"}
# The interpreter is slow, and other tests cover these at many shapes.
HEAVY = {"linear", "embed", "rms_norm"} | ops_of("dense") | HYBRID | WINDOWS

QWEN = ops_of("ngrams") | {"rope_angles", "rope_store", "compress_keys", "norm_and_mix_streams", "split_streams"}
GLM = {"linear_by_head", "store_latents", "pool_keys", "collapse_streams", "average_streams", "join_rows"}
DENSE = {"attention", "rope_attention"}
MTP = HYBRID | {"keep_boundary"}
DEEPSEEK = WINDOWS | ops_of("ngrams", "moe") | {"score_groups", "choose_groups", "keep_boundary"}
DEEPSEEK |= {"linear_pair", "spread_rows", "collapse_streams", "inject", "average_streams", "join_rows"}
ABSENT = {
    "copy": MTP | WINDOWS | {"add", "continue_copy", "draw_drafts", "settle_drafter", "fill"},
    "draft_model": MTP | WINDOWS | {"add", "copy_drafts", "rope_store", "rope_attention"},
    "mtp": GLM | WINDOWS | {"copy_drafts", "settle_drafter", "fill", *DENSE},
    "glm": QWEN | WINDOWS | {"copy_drafts", "settle_drafter", "fill", *DENSE, "add"},
    "dspark": MTP - DEEPSEEK | {"copy_drafts", "settle_drafter", "fill", *DENSE, "rope_store", "add"},
}
# See the test file of each op's module and, for those that are fused away, test_layers.py.
ELSEWHERE = ops_of("cache", "chain", "dflash2", "packing", "ranks", "standalone", "vision")
ELSEWHERE |= {"sum_experts", "swiglu", "geglu", "add_normed", "rope_queries"}
ELSEWHERE |= {"norm_streams", "mix_streams"}  # only older bundles have the latter


class CheckingDevice(CpuDevice):
    def __init__(self, kernels, repeats):
        super().__init__()
        self._kernels, self._repeats, self._loaded = kernels, repeats, {}
        self.checked, self._seen = set(), Counter()

    def allocate(self, arenas, blocks, buffers):
        self._lockstep = Lockstep(self._kernels, arenas, blocks, buffers)
        self._blocks, self._buffers = self._lockstep.reference._blocks, self._lockstep.reference._buffers

    def load_weights(self, stored):
        super().load_weights(stored)
        for name in stored:  # into the arena, which is what the kernels are given
            mapped = self._mapped.pop(name)
            self.view(self._buffers[name]).copy_(mapped)

    def load(self, program, in_phases=False):
        self._loaded[program.name] = program

    def launch(self, name, frame):
        self.launch_in_phases(name, lambda: None)

    def launch_in_phases(self, name, before_commit):
        program = self._loaded[name]
        for index, op in enumerate(program.ops):
            if op.name == "filter_logits" and op.phase == "commit":
                before_commit()
            key = (name, op.name, *op.buffers, op.attributes.get("prompt"))
            self._seen[key] += 1
            self._lockstep.run(program, index, check=op.name not in HEAVY or self._seen[key] <= self._repeats)
            self.checked.add(op.name)

    def close(self):
        self._kernels.close()


def model_and_drafter(folder, drafter):
    if drafter == "mtp":
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
        model = {"checkpoint": tiny_qwen38(folder / "target", **layers), "quantize": "nvfp4", "lookup_tables": "host"}
        return model, {"steps": 2, "reuse_selection": True}
    if drafter == "glm":
        return {"checkpoint": tiny_glm(folder / "target"), "quantize": "fp8"}, {"kind": "mtp", "steps": 2}
    if drafter == "dspark":  # a rounding could go either way
        return {"checkpoint": CHECKPOINT, "cache_rounding": "none", "lookup_tables": "host"}, {"block_size": 5}
    if drafter == "copy":
        return {"checkpoint": tiny_checkpoint(folder / "target", "qwen3")}, {}
    draft = {"checkpoint": tiny_checkpoint(folder / "draft", "llama", num_hidden_layers=1), "weights": "random"}
    return {"checkpoint": tiny_checkpoint(folder / "target", "qwen2")}, draft | {"steps": 2}


@pytest.mark.slow
@pytest.mark.gpu_tier("gpu-bfloat16-copy")
@pytest.mark.parametrize("drafter", ABSENT)
def test_every_op_of_a_served_batch_agrees_with_its_kernels(backend, drafter, tmp_path, monkeypatch, request):
    where, dtype = backend
    if where == "interpreter" and not FULL:
        if drafter in ("glm", "dspark"):
            pytest.skip("takes a minute, and its ops have tests of their own")
        request.getfixturevalue("sources_only")
    model, draft = model_and_drafter(tmp_path, drafter)
    recipe = write_recipe(
        tmp_path / "tiny.yaml",
        model=model | {"dtype": dtype},
        drafter={"kind": drafter} | draft,
        widths=[1, 4],
        capacities={"concurrency": 4, "context": 192, "prefill": [64, 128]},
    )
    target = INTERPRETED if where == "interpreter" else EMULATED or local_target()
    bundle = Bundle.open(compile_recipe(recipe, tmp_path / "b", targets=[target], mtp_only=True, progress=False).path)
    if where == "interpreter" or EMULATED:
        sources = bundle.manifest.cuda[target].kernels
        kernels = interpreting_device(where, lambda name: bundle.read(sources[name].source).decode())
        device = CheckingDevice(kernels, repeats=1)
    else:
        device = CheckingDevice(open_device(bundle, "cuda"), repeats=1000)
    monkeypatch.setattr(loader, "open_device", lambda *_: device)

    rng = random.Random(0)
    few = dict.fromkeys((7, 8, 9), 20.0)  # three likely tokens, so that drafts are found and accepted
    short, long = ([rng.choice((7, 8, 9)) for _ in range(length)] for length in (61, 131))
    penalised = Sampling(max_tokens=12, logit_bias=few, top_k=5, frequency_penalty=0.3, repetition_penalty=1.01)
    seeded = Sampling(max_tokens=12, logit_bias=few, seed=3, top_p=0.9, min_tokens=11, stop_token_ids=(9,), logprobs=3)
    engine = Engine(bundle, Options(adaptive=False, poison=True, seed=1, history_drafts=True))
    novel = Sampling(max_tokens=9, temperature=0, frequency_penalty=2, ignore_eos=True, prompt_logprobs=0)
    answers = generate(engine, [([5, 6], novel), (long, seeded), (short, penalised, partial(Forbidding, 7, 8))])
    answers += generate(engine, [([5, 6], replace(novel, prompt_logprobs=None))])  # restored, and drafted from history
    engine.close()

    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.offered for answer in answers)
    assert any("history" in event.draft_sources for event in answers[-1].events)
    assert device.checked == set(OPS) - ABSENT[drafter] - ELSEWHERE
