import copy
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from recipec.compiler.models import open_model
from recipec.compiler.spec import ModelSpec
from recipec.schema.errors import CheckpointError
from tests.checkpoints import FAMILIES, TINY_CONFIG
from tests.compiler.front_end import resolved

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LONG = {"head_dim": 128, "max_position_embeddings": 131072}


def opened(family, **config):
    return open_model(ModelSpec("target", {"model_type": family} | config, "config.json", False))


def reference(family, device, **config):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(config)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config", [{}, TINY_CONFIG | {"attention_bias": True, "mlp_bias": True, "head_dim": 24}])
def test_weights_and_defaults_are_those_of_transformers(family, config):
    model, expected = opened(family, **config), reference(family, "meta", **config)
    parts = {part.name: part.shape for weight in model.weights.values() for part in weight.parts}
    assert parts == {name: tuple(parameter.shape) for name, parameter in expected.named_parameters()}
    assert model.config.max_positions == expected.config.max_position_embeddings
    assert model.config.norm_eps == expected.config.rms_norm_eps
    assert model.config.sliding_window == getattr(expected.config, "sliding_window", None)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None, "head_dim": 64},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "head_dim": 96},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0}, "head_dim": 64},
    ],
)
def test_rope_frequencies_are_those_of_transformers(rope):
    config = TINY_CONFIG | LONG | rope
    ours = torch.tensor(opened("llama", **config).config.rope_frequencies)
    # torch's own float32 power is only promised to within one unit in the last place.
    torch.testing.assert_close(ours, reference("llama", "cpu", **config).model.rotary_emb.inv_freq, rtol=2.5e-7, atol=0)


@pytest.mark.parametrize(
    ("config", "window"),
    [
        ({"use_sliding_window": False, "max_window_layers": 0}, None),
        ({"use_sliding_window": True, "max_window_layers": 2}, None),
        ({"use_sliding_window": True, "max_window_layers": 1}, 64),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}, 64),
    ],
)
def test_a_window_counts_only_if_a_layer_uses_it(config, window):
    assert opened("qwen2", **TINY_CONFIG, sliding_window=64, **config).config.sliding_window == window


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not implemented.*Qwen3ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not implemented"),
        ({"model_type": "gemma"}, '"gemma" is not implemented'),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, '"yarn", which is not implemented'),
        ({"rope_scaling": {"factor": 4}}, "no RoPE type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "rope_scaling.low_freq_factor is missing"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "differs by layer type"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "wide"}, 'hidden_size is "wide"'),
        ({"rope_theta": math.nan}, "rope_theta is NaN"),
    ],
)
def test_what_is_not_implemented_is_refused(config, message):
    with pytest.raises(CheckpointError, match=message):
        opened("llama", **TINY_CONFIG | config)


@pytest.mark.parametrize(("name", "parameters"), [("1b", 1_235_814_400), ("8b", 8_030_261_248)])
def test_random_llama_recipes_have_the_real_sizes(name, parameters):
    weights = resolved(Path(__file__).parents[2] / f"recipes/llama-{name}-random.yaml").models[0].model.weights
    assert sum(math.prod(weight.shape) for weight in weights.values() if weight.parts) == parameters
