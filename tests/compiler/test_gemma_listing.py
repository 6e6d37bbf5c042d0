"""The real Gemma checkpoints as headers with no bytes behind them, whose names and shapes are transformers'."""

import re
from collections import Counter

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from recipec.codegen.lowering import lower
from recipec.compiler.ir.spec import ModelSpec
from recipec.compiler.models.model import open_model
from recipec.compiler.passes.held_weights import previewed
from recipec.compiler.passes.programs import trace_some
from recipec.compiler.recipe import open_recipe
from recipec.compiler.resolve import resolve
from recipec.compiler.weights.checkpoint import flattened
from recipec.compiler.weights.checkpoint.tensors import plan_weights
from recipec.schema.errors import CheckpointError, RecipecError
from tests.support import RECIPES
from tests.support.checkpoints import write_recipe
from tests.support.commands import report
from tests.support.front_end import QUIET
from tests.support.listings import matrix, stored, write_listing


def config_of(recipe, section):
    return yaml.safe_load((RECIPES / f"gemma-4-{recipe}-random.yaml").read_text())[section]["config"]


DENSE, MOE = config_of("31b", "model"), config_of("26b-a4b", "model")
UNIFIED = {key: value for key, value in DENSE.items() if key != "hidden_size_per_layer_input"}
UNIFIED |= {"model_type": "gemma4_unified_text", "hidden_size": 3840, "intermediate_size": 15360}
UNIFIED |= {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
UNIFIED |= {"num_global_key_value_heads": 1}
THIRD = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
THIRD |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
THIRD |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def listing_of(config):
    """Also returns the config as transformers saves it."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    tensors = {name: stored("BF16", *own.shape) for name, own in model.state_dict().items() if name != "lm_head.weight"}
    return tensors, yaml.safe_load(model.config.to_json_string())


def opened(config):
    return open_model(ModelSpec("target", flattened(config), "config.json", random_weights=False))


@pytest.mark.slow
@pytest.mark.parametrize(("config", "billions"), [(MOE, 25.2), (UNIFIED, 11.9), (THIRD, 27.0)])
def test_every_tensor_is_read_under_either_spelling_of_the_config(config, billions):
    listing, saved = listing_of(config)
    assert sum(tensor.size for tensor in listing.values()) / 2e9 == pytest.approx(billions, abs=0.06)
    assert opened(saved).config == opened(config).config
    plan_weights(opened(config), listing, "release", None)
    with pytest.raises(CheckpointError, match=r"holds model\.layers\.0\.extra\.weight"):
        plan_weights(opened(config), listing | {"model.layers.0.extra.weight": stored("BF16", 1)}, "release", None)


@pytest.mark.slow
def test_the_31b_in_int4_with_its_assistant_and_64k_tokens_fits_24_gib(tmp_path):
    listing = {"model.vision_tower.std_bias": stored("BF16", 1152)}
    for name, tensor in listing_of(DENSE)[0].items():
        name = name.replace("model.", "model.language_model.")
        listing |= matrix(name, *tensor.shape, "int4") if "_proj" in name else {name: tensor}
    write_listing(tmp_path / "model", {"model_type": "gemma4", "text_config": DENSE}, listing)
    text = config_of("31b", "drafter") | {"model_type": "gemma4_text", "vocab_size_per_layer_input": 0}
    listing, saved = listing_of({"model_type": "gemma4_assistant", "text_config": text, "backbone_hidden_size": 5376})
    write_listing(tmp_path / "drafter", saved, listing)
    models = {section: {"checkpoint": tmp_path / section} for section in ("model", "drafter")}
    recipe = write_recipe(tmp_path / "recipe.yaml", extends="gemma-4-31b", **models)
    found = report("check", recipe, "--gpu-memory", "24GiB", "--target", "sm_89")
    assert (found["recipe"]["drafter"]["kind"], found["memory"]["context"]) == ("assistant", 2**16)


def launches(recipe, layers):
    changes = [f"model.config.num_hidden_layers={layers}", "model.quantize=int4", "drafter=none", "widths=1"]
    resolved = resolve(open_recipe(recipe, changes), ("sm_90",), QUIET)
    entries = [entry for entry in resolved.spec.catalog if entry.name == "decode-b1"]
    storage, graphs = trace_some(resolved.spec, [previewed(resolved.models[0])], entries)
    (graph,) = graphs.values()
    lowered = lower(graph.ops, storage.buffers | graph.buffers, storage.sizes, ["sm_90"])
    return Counter(launch.kernel.partition("-")[0] for launch in lowered.launches["sm_90"])


@pytest.mark.slow
def test_a_layer_of_one_row_takes_the_launches_of_one_of_qwen3():
    pytest.importorskip("triton", reason="Triton installs on Linux only")
    gemma, qwen = (launches(name, 3) - launches(name, 2) for name in ("gemma-4-31b-random", "qwen3-8b-eagle3-random"))
    assert gemma == qwen and gemma.total() == 5


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            "model.config.hidden_size_per_layer_input=256",
            "hidden_size_per_layer_input is 256, and per-layer embeddings",
        ),
        ("model.config.num_kv_shared_layers=18", "num_kv_shared_layers is 18, and shared KV layers"),
        ("model.config.use_bidirectional_attention=all", 'use_bidirectional_attention is "all", which is not'),
        ("model.config.hidden_activation=silu", 'hidden_activation is "silu"'),
        ("model.config.per_layer_config={'5': {head_dim: 64}}", "must be the same for each layer of full_attention"),
        ("drafter.config.use_ordered_embeddings=true", "use_ordered_embeddings is true, which is not implemented"),
        ("drafter.config.backbone_hidden_size=2816", "is 2816, and the target's hidden size is 5376"),
        ("drafter.config.num_key_value_heads=8", "with 8 key heads of 256 and a window of 1024, and the target has"),
    ],
)
def test_what_is_not_read_is_refused_by_name(change, complaint):
    with pytest.raises(RecipecError, match=re.escape(complaint)):
        resolve(open_recipe("gemma-4-31b-random", [change]), ("cpu",), QUIET)
