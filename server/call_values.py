"""The values of a call's arguments, which the XML forms write as bare text."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from recipec.server.tools import Tool

_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_MAX_SCHEMA_NODES = 64  # looked at to find one parameter's types; references may form a cycle


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)  # models put raw newlines in strings


def decoded(text: str) -> object:
    """The value that the text spells, or else the text itself."""
    try:
        return DECODER.decode(_PYTHON_SPELLINGS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text


def typed(text: str, tool: Tool | None, parameter: str) -> object:
    """The value that the text spells, if the parameter has that type or no known one. Otherwise the text itself."""
    value, types = decoded(text), _types(tool, parameter)
    return value if not isinstance(value, str) and (not types or types & _JSON_TYPES[type(value)]) else text


def _types(tool: Tool | None, parameter: str) -> set[str]:
    """The schema has not been validated, so any part of it may have any shape."""
    root = tool.parameters if tool else {}
    pending, types = [_at(root, ["properties", parameter])], set[str]()
    for _ in range(_MAX_SCHEMA_NODES):
        if pending and isinstance(schema := pending.pop(), Mapping):
            types.update(name for name in _listed(schema.get("type", [])) if isinstance(name, str))
            for value in _listed(schema.get("enum", [])) + ([schema["const"]] if "const" in schema else []):
                types |= _JSON_TYPES[type(value)]
            pending += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(key, []))]
            if isinstance(reference := schema.get("$ref"), str):
                pending.append(_at(root, reference.split("/")[1:]))
    return types


def _at(schema: object, path: list[str]) -> object:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
