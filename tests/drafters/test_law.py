"""Sampled text against the target's exact law, with drafts from a reduced vocabulary under a Markov head."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import TINY_CONFIG, tiny_checkpoint, write_recipe
from tests.compiler.front_end import resolved
from tests.engines import DEVICES, build, generate, started
from tests.models.test_distribution import POLICY, PROMPT, SAMPLES, SHAPE, chi_square, joint_law


def tiny_dspark(folder, target):
    """It knows the tokens 0, 2 and 3."""
    config = TINY_CONFIG | SHAPE | {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "head_dim": 8}
    config |= {"draft_vocab_size": 3, "block_size": 3, "mask_token_id": 4, "markov_rank": 4, "target_layer_ids": [-1]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    recipe = write_recipe(folder / "recipe.yaml", model=target, drafter={"checkpoint": folder, "weights": "random"})
    parts = [part for weight in resolved(recipe).models[1].model.weights.values() for part in weight.parts]
    generator = torch.Generator().manual_seed(0)
    tensors = {part.name: torch.randn(part.shape, generator=generator) / part.shape[-1] ** 0.5 for part in parts}
    tensors = {name: tensor + ("norm" in name) for name, tensor in tensors.items()}
    tensors["markov_head.markov_w2.weight"] *= 4
    save_file(tensors | {"d2t": torch.tensor([0, 1, 1])}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("verifier", ["generated", "flashinfer"])
def test_output_has_the_targets_law(tmp_path, device, verifier):
    target = tiny_checkpoint(tmp_path / "target", "llama", seed=3, **SHAPE)
    bundle = build(
        tmp_path,
        device,
        model={"checkpoint": target, "dtype": "float32"},
        drafter={"checkpoint": tiny_dspark(tmp_path / "drafter", target)},
        verifier=verifier,
        widths=[1, 3],
        capacities={"context": 64, "concurrency": 16},
    )
    with started(bundle) as engine:
        answers = generate(engine, [(PROMPT, POLICY)] * (SAMPLES[device] // 2))
    events = [event for answer in answers for event in answer.events]
    assert {token for event in events for token in event.drafts} == {0, 2, 3}
    assert all(sum(event.accepted == count for event in events if len(event.drafts) == 2) > 25 for count in range(3))
    assert chi_square(answers, joint_law(target)) > 1e-3
