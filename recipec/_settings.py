"""The keyword arguments that `Engine.stream` takes, and their types."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from recipec.schema.errors import RequestError


def _holds(value: object, kind: type) -> bool:
    try:
        return isinstance(value, Collection) and all(isinstance(item, kind) for item in value)
    except TypeError:  # an array of no dimensions
        return False


_Form = tuple[str, Callable[[Any], bool]]
_WHOLE: _Form = "a whole number", lambda value: isinstance(value, Integral) and not isinstance(value, bool)
_NUMBER: _Form = "a number", lambda value: isinstance(value, Real)
_OPTIONS: _Form = "a mapping with string keys", lambda value: isinstance(value, Mapping) and _holds(value, str)
_SETTINGS: dict[str, _Form] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs"), _WHOLE),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _NUMBER),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), _NUMBER),
    **dict.fromkeys(("structured_outputs", "chat_template_kwargs"), _OPTIONS),
    "cache_salt": ("a string", lambda value: isinstance(value, str)),
    "ignore_eos": ("True or False", lambda value: isinstance(value, bool)),
    "logit_bias": ("a mapping of token ids to numbers", lambda value: isinstance(value, Mapping)),
    "stop": ("a string or a list of strings", lambda value: isinstance(value, Sequence) and _holds(value, str)),
    "stop_token_ids": ("a list of token ids", lambda value: _holds(value, Integral)),
}


def check_settings(**settings: object) -> None:
    """Names and types only: the runtime checks the ranges."""
    for name, value in settings.items():
        if name not in _SETTINGS:
            message = f"{name} is not a setting; the settings are {', '.join(sorted(_SETTINGS))}"
            raise RequestError(message, name, "unsupported_parameter")
        form, fits = _SETTINGS[name]
        if value is not None and not fits(value):
            raise RequestError(f"{name} must be {form}", name)
