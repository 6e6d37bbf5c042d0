"""From a request's bytes to its body. A field that the body lacks is refused if it would change the answer."""

import logging
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from recipec.schema.errors import RequestError
from recipec.server.fields import Body

# Fields that would change the answer, each with the values at which it does not. A body that lacks one refuses it.
_REFUSED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_IN_ITS_PLACE = {
    "function_call": "tool_choice",
    "functions": "tools",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "prompt_logprobs": "echo with logprobs, on /v1/completions",
    "return_tokens_as_token_ids": "return_token_ids",
    "tool_choice": "/v1/chat/completions",
    "tools": "/v1/chat/completions",
}
_HARMLESS = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
_MAX_LOGGED_NAMES = 1000
_logged_names: set[str] = set()
_log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], data: bytes) -> B:
    try:
        document = from_json(data)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    given = {name: value for name, value in document.items() if value is not None}
    for name, value in given.items():
        if name in kind.model_fields or name in _HARMLESS:
            continue
        if name == "best_of" and value == given.get("n"):  # every answer is returned, so none is chosen
            continue
        if name in _REFUSED:
            if value not in _REFUSED[name]:
                raise unsupported(name)
        else:
            _log_once(name[:100])
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "missing":
            raise RequestError(f"{name} is required", name) from None
        if forms := kind.model_fields[name].description:
            raise RequestError(f"{name} must be {forms}", name) from None
        raise RequestError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", name) from None


def unsupported(name: str) -> RequestError:
    remedy = f"use {_IN_ITS_PLACE[name]}" if name in _IN_ITS_PLACE else "leave it out"
    return RequestError(f"{name} is not supported; {remedy}", name, "unsupported_parameter")


def _log_once(name: str) -> None:
    if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(name)
        _log.warning("ignoring the unknown request field %r", name)
