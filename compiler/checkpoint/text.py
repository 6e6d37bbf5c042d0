"""A checkpoint's tokenizer, chat template, end tokens and sampling defaults."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from tokenizers import AddedToken, Tokenizer

from recipec.compiler.checkpoint import Checkpoint
from recipec.compiler.progress import Reporter
from recipec.compiler.wording import listed, shown
from recipec.schema.errors import CheckpointError
from recipec.schema.manifest import CHAT_TEMPLATE_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_FILE

GENERATION_FILE = "generation_config.json"

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SLOW_TOKENIZERS = ("tokenizer.model", "vocab.json", "tekken.json")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Text:
    token_ids: dict[str, int]  # added tokens included
    eos_token_id: int | None
    files: dict[str, bytes]  # for the bundle


class _SamplingDefaults(BaseModel, allow_inf_nan=False):
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


def read_text(checkpoint: Checkpoint, reporter: Reporter, default_template: str | None = None) -> Text | None:
    source = checkpoint.text(_TOKENIZER)
    if source is None:
        if others := [name for name in _SLOW_TOKENIZERS if name in checkpoint.files.names]:
            reporter.note(
                f"{checkpoint.files.label} has {listed(others, 'and')} but no {_TOKENIZER}, so it works with token "
                "ids only. AutoTokenizer's save_pretrained in transformers writes that file."
            )
        return None
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{checkpoint.label(_TOKENIZER)} is damaged: {error}") from None
    settings = checkpoint.json(_SETTINGS)
    # Training scripts leave truncation and padding switched on, which would silently alter prompts.
    if _add_listed_tokens(tokenizer, settings, checkpoint) or tokenizer.truncation or tokenizer.padding:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        source = str(tokenizer.to_str())
    token_ids: dict[str, int] = tokenizer.get_vocab(with_added_tokens=True)
    if not token_ids:
        raise CheckpointError(f"{checkpoint.label(_TOKENIZER)} has no tokens")

    special = _special_tokens(checkpoint.json("special_tokens_map.json")) | _special_tokens(settings)
    files = {TOKENIZER_FILE: source.encode(), SPECIAL_TOKENS_FILE: json.dumps(special, indent=1).encode()}
    if template := _chat_template(checkpoint, settings) or default_template:
        files[CHAT_TEMPLATE_FILE] = template.encode(errors="replace")
    return Text(token_ids, token_ids.get(special["eos_token"]) if "eos_token" in special else None, files)


def eos_token_ids(config: dict[str, Any], origin: str) -> list[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token) is not int for token in ids):
        raise CheckpointError(f"{origin}: eos_token_id is {json.dumps(value)}; it must be an id or a list of ids")
    return ids


def sampling_defaults(generation: dict[str, Any], origin: str) -> dict[str, int | float]:
    try:
        defaults = _SamplingDefaults.model_validate(generation).model_dump(exclude_none=True)
    except ValidationError as error:
        fault = error.errors()[0]
        advice = fault["msg"].replace("Input", "it", 1)
        raise CheckpointError(f"{origin}: {fault['loc'][0]} is {shown(fault['input'])}; {advice}") from None
    return defaults | ({"top_k": 0} if defaults.get("top_k") == -1 else {})


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {name: settings.get(name) for name in _SPECIAL_TOKENS}
    contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def _add_listed_tokens(tokenizer: Any, settings: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """Adds the tokens that only tokenizer_config.json lists, as transformers does, and says whether there were any."""
    try:
        entries = {int(index): entry for index, entry in (settings.get("added_tokens_decoder") or {}).items()}
        absent = sorted(index for index, entry in entries.items() if tokenizer.token_to_id(entry["content"]) is None)
        for index in absent:
            flags = {flag: bool(entries[index][flag]) for flag in _ADDED_TOKEN_FLAGS if flag in entries[index]}
            tokenizer.add_tokens([AddedToken(entries[index]["content"], **flags)])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(f"{checkpoint.label(_SETTINGS)}: added_tokens_decoder is damaged") from None
    return bool(absent)


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    if template := checkpoint.text("chat_template.jinja"):
        return template.replace("\r\n", "\n")
    given = settings.get("chat_template") or checkpoint.json("chat_template.json").get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    if isinstance(given, dict):
        given = given.get("default", next(iter(given.values())) if len(given) == 1 else given)
    if given is not None and not isinstance(given, str):
        raise CheckpointError(
            f"{checkpoint.label(_SETTINGS)}: chat_template must be text, or a list with a template named default"
        )
    return given
