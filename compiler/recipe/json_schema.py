"""The recipe's JSON Schema, by which editors complete and check one."""

import json
from typing import Any

from recipec.compiler.recipe.keys import SECTIONS, Recipe
from recipec.compiler.recipe.written import SHORTHANDS

SCHEMA_FILE = "recipe.schema.json"
EDITOR_HINT = f"# yaml-language-server: $schema={SCHEMA_FILE}"

_MEANINGS = {
    "extends": "A recipe file, relative to this one, or a shipped recipe's name. This recipe's keys are laid over its.",
    "name": "The bundle goes to bundles/<name>. Default: the file's stem.",
    "model": "The target model. A lone value is its checkpoint.",
    "checkpoint": "A Hub id (OWNER/NAME), or a folder relative to this file.",
    "revision": "A branch, tag or commit on the Hub.",
    "adapter": "A PEFT LoRA, as a Hub id or a folder. It is merged at compile time, before any quantizing.",
    "adapter_revision": "The adapter's branch, tag or commit on the Hub.",
    "weights": "random fills the weights at load and stores none, for benchmarks.",
    "config": "Values laid over config.json, or all of it where there is no checkpoint.",
    "quantize": "Quantizes a plain checkpoint at compile time. For a GPU, a drafter is quantized by default.",
    "implementation": "A plugin class: FILE.py:CLASS, or the name of an entry point.",
    "dtype": "auto is bfloat16 if any target is CUDA, else float32.",
    "embedding": "host keeps the token embedding in pinned host memory, unless it is the head too.",
    "lookup_tables": "host keeps huge n-gram tables in pinned host memory.",
    "vision": "false leaves out the vision tower. Default: it is compiled if the checkpoint has one.",
    "drafter": "What proposes tokens. A lone value is its kind. Default: the checkpoint's own, else copy.",
    "kind": "With a checkpoint, it is recognised and may be left out.",
    "fixed_width": "The width that serving uses by default. Default: adaptive.",
    "head": "Quantizes the head that drafts read; for a GPU the default is nvfp4. Verification keeps the original.",
    "steps": "The most drafts that a learned drafter makes in a round. Copies fill the rest.",
    "copies": "Whether copies of the request's own text may replace or extend a learned drafter's drafts.",
    "reuse_selection": "Whether later MTP steps keep the first one's sparse selection.",
    "block_size": "Drafts in one block of the DSpark layers that the target's own checkpoint holds.",
    "kv_cache": "fp8 stores keys and values in 8 bits, which is lossy. auto is the bundle's dtype.",
    "prefill_activations": "fp8 reads prompts faster, and is lossy. It needs FP8 weights, and sm_89 or later on a GPU.",
    "cache_rounding": "none keeps cache entries in the bundle's dtype, where the model would round them further.",
    "verifier": "The generated verifier, or FlashInfer's chain sampler.",
    "recurrent_commit": "checkpoints is the slower reference for committing recurrent state.",
    "widths": "Drafts + 1 of each compiled round. Increasing, includes 1, at most 16. Ranges such as 1-6 work.",
    "capacities": "The sizes that the graphs and the memory plan are made for.",
    "concurrency": "Requests that run at once.",
    "context": "Tokens of prompt and output. Default: the model's limit, lowered at load to what fits.",
    "prefill": "Rows of each prefill graph: increasing multiples of 64. Longer prompts run in chunks.",
    "image_tokens": "Tokens of each vision graph: increasing multiples of 64. A larger image is scaled down.",
    "speculative_tokens": "The most that batch x width may be, width 1 aside.",
    "speculative_shapes": "auto, or the only speculative graphs to compile besides those of width 1.",
    "batch": "Requests in the round: a power of two.",
    "width": "Drafts + 1.",
    "draws": "Drafts drawn for each request of a packed round.",
    "rows": "Target rows that the requests of a packed round share.",
    "parallel": "How the model is split between GPUs.",
    "tensor": "GPUs between which the weights are split: 1, 2, 4 or 8.",
}


def recipe_schema() -> str:
    schema = Recipe.model_json_schema()
    keys = schema["properties"] = {"extends": {"type": "string"}} | schema["properties"]
    for section, key in SHORTHANDS.items():
        name = SECTIONS[section].__name__
        keys[section] = {"anyOf": [{"$ref": f"#/$defs/{name}"}, _bare(schema["$defs"][name]["properties"][key])]}
    for part in (schema, *schema["$defs"].values()):
        part["properties"] = {
            key: _described(key, value, optional=key not in ("kind", "batch", "width"))
            for key, value in part["properties"].items()
        }
    del schema["required"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A recipec recipe"}
    needs = {"anyOf": [{"required": ["model"]}, {"required": ["extends"]}]}
    return json.dumps(head | _bare(schema) | needs, indent=1) + "\n"


def _described(key: str, value: dict[str, Any], optional: bool) -> dict[str, Any]:
    """An optional key may be left empty."""
    forms = [form for form in _forms(_bare(value)) if form != {"type": "null"}] + [{"type": "null"}] * optional
    default = value.get("default")
    shown = {} if default is None or isinstance(default, dict) or key == "kind" else {"default": default}
    return {"description": _MEANINGS[key], "anyOf": forms} | shown


def _forms(value: dict[str, Any]) -> list[dict[str, Any]]:
    return [form for option in value["anyOf"] for form in _forms(option)] if "anyOf" in value else [value]


def _bare(value: dict[str, Any]) -> dict[str, Any]:
    return {word: content for word, content in value.items() if word not in ("title", "default")}
