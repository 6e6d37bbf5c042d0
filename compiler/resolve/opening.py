"""From a section of a recipe to a model: its checkpoint, its config under the recipe's values, and its tokenizer."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from recipec.compiler.drafters.registry import KINDS
from recipec.compiler.drafters.standalone_config import lifted
from recipec.compiler.drafters.standalone_keys import NEUTRAL
from recipec.compiler.ir.spec import ModelSpec
from recipec.compiler.models.family import Family
from recipec.compiler.models.hf_config import naming
from recipec.compiler.models.model import Model, open_model
from recipec.compiler.models.registry import CONFIG_KEYS
from recipec.compiler.models.rope import laid_over
from recipec.compiler.models.tables import HEAD
from recipec.compiler.progress import Reporter
from recipec.compiler.recipe import RecipeFile
from recipec.compiler.recipe.keys import ModelSource
from recipec.compiler.resolve.locating import drafter_checkpoint, target_checkpoint
from recipec.compiler.weights.checkpoint import CONFIG_FILE, Checkpoint, flattened
from recipec.compiler.weights.checkpoint.tensors import has_tensor, preview_segments
from recipec.compiler.weights.checkpoint.text import TextFiles, read_text
from recipec.compiler.weights.formats.segments import Segments, choose_segments
from recipec.compiler.wording import closest
from recipec.schema.manifest import TOKENIZER_FILE

_TIED = "tie_word_embeddings"
_DRAFTER_KEYS = (*NEUTRAL, *(key for kind in KINDS.values() for key in kind.keys))
_KNOWN_CONFIG_KEYS = sorted({*CONFIG_KEYS, *_DRAFTER_KEYS, "bos_token_id", "eos_token_id", "pad_token_id"})


@dataclass(frozen=True)
class OpenedModel:
    spec: ModelSpec
    model: Model
    checkpoint: Checkpoint | None
    text: TextFiles | None

    def segments(self) -> Segments:
        """Reads only a checkpoint's headers."""
        if self.checkpoint and not self.spec.random_weights:
            return preview_segments(self.checkpoint, self.model, self.spec.quantize)
        return choose_segments(self.model.weights, None, self.spec.quantize, ranks=self.model.ranks)

    def reopened(self, spec: ModelSpec) -> "OpenedModel":
        """Returns the same model under a changed spec."""
        family = self.model.family
        config = family.config_of(spec)
        if family.with_tokenizer:
            with naming(spec.origin):
                config = family.with_tokenizer(config, spec, self.text.files[TOKENIZER_FILE] if self.text else None)
        return replace(self, spec=spec, model=open_model(spec, family, config))


def locate(section: str, recipe_file: RecipeFile, reporter: Reporter) -> tuple[ModelSpec, Checkpoint | None]:
    """Finds the recipe's `model` or `drafter`. Only config.json is read."""
    source: ModelSource = getattr(recipe_file.recipe, section)
    role = "target" if section == "model" else section
    checkpoint = (target_checkpoint if section == "model" else drafter_checkpoint)(recipe_file, reporter)
    stored, overrides = flattened(checkpoint.config if checkpoint else {}), flattened(source.config)
    if role == "drafter" and not source.implementation:
        stored, overrides = lifted(stored), lifted(overrides)
    for key in () if source.implementation else overrides:
        # A config may hold any key, so only a near miss of one that matters is taken for a slip.
        if key not in (*stored, *_KNOWN_CONFIG_KEYS) and (meant := closest(key, _KNOWN_CONFIG_KEYS, cutoff=0.85)):
            recipe_file.origin.note((section, "config", key), f"is not a known key; did you mean {meant}?")
    origin = f"{section}.config"
    if checkpoint:
        origin = f"{origin} over {checkpoint.label(CONFIG_FILE)}" if source.config else checkpoint.label(CONFIG_FILE)
    recipe = recipe_file.recipe
    return ModelSpec(
        role,
        laid_over(stored, overrides),
        origin,
        source.weights == "random",
        source.quantize,
        host_tables=recipe.model.lookup_tables == "host",
        host_embedding=recipe.model.embedding == "host",
        context=recipe.capacities.context,
        ranks=recipe.parallel.tensor,
    ), checkpoint


def blaming_config(spec: ModelSpec, recipe_file: RecipeFile) -> AbstractContextManager[None]:
    """Gives a config's fault to the recipe's own values if it has any, and otherwise to the checkpoint."""
    section, source = _source(spec, recipe_file)
    return recipe_file.origin.blaming((section, "config" if source.config or not source.checkpoint else "checkpoint"))


def open_located(
    spec: ModelSpec, family: Family[Any], checkpoint: Checkpoint | None, recipe_file: RecipeFile, reporter: Reporter
) -> OpenedModel:
    if family.ties_head and checkpoint and _lacks_head(spec, checkpoint, recipe_file):
        spec = replace(spec, config=spec.config | {_TIED: True})
    with blaming_config(spec, recipe_file):
        model = open_model(spec, family)  # before the tokenizer is fetched, so that a refusal comes at once
    if spec.host_embedding and spec.role == "target" and model.config.tied:
        complaint = "is host, but it is also this model's head, which every step reads whole; remove it"
        recipe_file.origin.note(("model", "embedding"), complaint)
    template = family.chat_template.read_text("utf-8") if family.chat_template else None
    opened = OpenedModel(spec, model, checkpoint, read_text(checkpoint, reporter, template) if checkpoint else None)
    with blaming_config(spec, recipe_file):
        return opened.reopened(spec) if family.with_tokenizer else opened


def _source(spec: ModelSpec, recipe_file: RecipeFile) -> tuple[str, ModelSource]:
    section = "model" if spec.role == "target" else spec.role
    return section, getattr(recipe_file.recipe, section)


def _lacks_head(spec: ModelSpec, checkpoint: Checkpoint, recipe_file: RecipeFile) -> bool:
    """Only tensors tell if no config decides it: Mistral 3's releases leave unsaid that they have their own."""
    decided = _TIED in checkpoint.config | flattened(_source(spec, recipe_file)[1].config) or spec.config.get(_TIED)
    return not (decided or spec.random_weights or has_tensor(checkpoint, lambda name: HEAD in name.split(".")))
