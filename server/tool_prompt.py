"""Tools for a chat template that knows none: they, past calls and their results are written into ordinary turns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from recipec.server.messages import Turn
from recipec.server.tools import DEFAULT_FORM


def with_tools_as_text(turns: Sequence[Turn], definitions: Sequence[Mapping[str, Any]]) -> list[Turn]:
    instructions = "\n".join(
        [
            "You can call these functions:",
            *(_json(definition["function"]) for definition in definitions),
            "",
            "To call one, reply in this form:",
            _tagged('{"name": "the function\'s name", "arguments": {"a parameter": "its value"}}'),
        ]
    )
    has_system = turns[0]["role"] == "system"
    system = f"{turns[0]['content']}\n\n{instructions}" if has_system else instructions
    written: list[Turn] = [{"role": "system", "content": system}]
    previous_role = None
    for turn in turns[has_system:]:
        if turn["role"] == "tool":
            turn_as_text = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        else:
            turn_as_text = _with_calls_as_text(turn)
        if previous_role == "tool" and turn_as_text["role"] == "user":  # many templates insist that roles alternate
            written[-1]["content"] += "\n" + turn_as_text["content"]
        else:
            written.append(turn_as_text)
        previous_role = turn["role"]
    return written


def _with_calls_as_text(turn: Turn) -> Turn:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [_tagged(_json({"name": called.get("name"), "arguments": called["arguments"]})) for called in functions]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _tagged(call: str) -> str:
    return f"{DEFAULT_FORM.opener}\n{call}\n{DEFAULT_FORM.closer}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
