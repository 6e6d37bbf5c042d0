"""The golden drafters, and copies of them in the layouts whose own implementations are not packaged."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.drafters.make_golden import GOLDEN

TARGET = GOLDEN / "target"
TEXT = json.loads((GOLDEN / "text.json").read_text())


def copied(name, folder):
    return shutil.copytree(GOLDEN / name, folder / "drafter")


def edit_tensors(checkpoint, changes):
    save_file(load_file(checkpoint / "model.safetensors") | changes, checkpoint / "model.safetensors")


def _flat(checkpoint, *kept, **added):
    config = json.loads((checkpoint / "config.json").read_text())
    flat = config["transformer_layer_config"] | {key: config[key] for key in kept} | added
    (checkpoint / "config.json").write_text(json.dumps(flat))
    return checkpoint


def as_original_eagle3(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    torch.save(renamed, checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    return _flat(checkpoint, "draft_vocab_size", architectures=["LlamaForCausalLM"])


def as_sglang_eagle3(checkpoint):
    """The default taps, named by the layers that they leave."""
    return _flat(checkpoint, "draft_vocab_size", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]})


def as_deepspec_eagle3(checkpoint):
    return _flat(checkpoint, "norm_before_fc", architectures=["Qwen3Eagle3Model"], target_layer_ids=[0, 1, 2, 4, 5])


def as_deepspec_dspark(checkpoint):
    target = load_file(TARGET / "model.safetensors")
    copies = {"embed_tokens.weight": target["model.embed_tokens.weight"], "lm_head.weight": target["lm_head.weight"]}
    edit_tensors(checkpoint, copies)
    kept = ("block_size", "mask_token_id", "markov_rank")
    return _flat(checkpoint, *kept, architectures=["Qwen3DSparkModel"], target_layer_ids=[-1, 2, 5])
