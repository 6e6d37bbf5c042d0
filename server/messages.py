"""Chat messages in OpenAI's form, reshaped into the turns that chat templates expect."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from recipec.schema.errors import RequestError

Message = Mapping[str, Any]
Turn = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def turns_of(messages: Sequence[Message], separator: str) -> list[Turn]:
    """`separator` goes between the parts of a content."""
    if not messages:
        raise RequestError("messages is empty", "messages")
    return [_turn(message, f"messages[{index}]", separator) for index, message in enumerate(messages)]


def readings(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The conversation as it was given, then ever plainer forms of it, for a template that refuses the last."""
    # Each mending of calls is tried before system turns are given up, and only as far as the template needs it.
    for with_system in _stages(turns, _fold_later_system_turns, _fold_system_turns):
        yield from _stages(with_system, _drop_broken_arguments, _shorten_call_ids, _split_parallel_calls)


def _stages(turns: list[Turn], *steps: Callable[[list[Turn]], list[Turn]]) -> Iterator[list[Turn]]:
    yield turns
    for simplify in steps:
        if (simpler := simplify(turns)) != turns:
            turns = simpler
            yield turns


def _turn(message: Message, where: str, separator: str) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", where)
    turn = {key: value for key, value in message.items() if value is not None}
    if turn["role"] == "developer":
        turn["role"] = "system"
    if "content" not in turn and turn["role"] != "assistant":
        raise RequestError(f"{where} has no content", f"{where}.content")
    turn["content"] = _text(turn.get("content", ""), f"{where}.content", separator)
    if (calls := turn.pop("tool_calls", [])) != []:
        turn["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
    if reasoning := [turn[key] for key in _REASONING_KEYS if key in turn]:
        turn = {"thinking": reasoning[0]} | turn | {"reasoning_content": reasoning[0]}  # the names that templates read
    return turn


def _text(content: object, where: str, separator: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    return separator.join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise RequestError(f"{where} must be an object with a type", where)
    if kind not in ("text", "refusal"):
        raise RequestError(
            f"{where} has the type {kind}, and only text and image_url are supported", where, "unsupported_value"
        )
    if not isinstance(text := part.get(kind), str):
        raise RequestError(f"{where}.{kind} must be a string", where)
    return text


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    """OpenAI sends a call's arguments as JSON text, and templates expect an object."""
    if not isinstance(calls, list) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) for call in calls
    ):
        raise RequestError(f"{where} must be a list of objects, each with a function", where)
    return [_with_arguments(call, _parsed(call["function"].get("arguments") or {})) for call in calls]


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments  # cut off by an earlier answer's budget


def _with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _drop_broken_arguments(turns: list[Turn]) -> list[Turn]:
    def mended(call: dict[str, Any]) -> dict[str, Any]:
        return call if isinstance(call["function"]["arguments"], Mapping) else _with_arguments(call, {})

    return [
        turn | {"tool_calls": [mended(call) for call in turn["tool_calls"]]} if "tool_calls" in turn else turn
        for turn in turns
    ]


def _shorten_call_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates insist on nine letters or digits, which the ids of other servers and of clients are not."""

    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(given := holder.get(key), str) or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return holder
        return holder | {key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    return [
        turn | {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]}
        if "tool_calls" in turn
        else shortened(turn, "tool_call_id")
        for turn in turns
    ]


def _split_parallel_calls(turns: list[Turn]) -> list[Turn]:
    """Llama 3's templates take one call a turn. So each call gets its own, followed by its result."""
    split: list[Turn] = []
    awaited: dict[str, Turn] = {}  # by id, the turns of calls whose results have not come
    for turn in turns:
        if turn["role"] != "tool":
            split += awaited.values()
            awaited = {}
        elif answered := awaited.pop(str(turn.get("tool_call_id")), None):
            split.append(answered)
        calls = turn.get("tool_calls", [])
        if turn["role"] == "assistant" and 1 < len(calls) == len({str(call.get("id")) for call in calls}):
            heads = [turn, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            awaited = {
                str(call.get("id")): head | {"tool_calls": [call]} for head, call in zip(heads, calls, strict=True)
            }
        else:
            split.append(turn)
    return [*split, *awaited.values()]


def _fold_later_system_turns(turns: list[Turn]) -> list[Turn]:
    return turns[:1] + _fold_system_turns(turns[1:])


def _fold_system_turns(turns: list[Turn]) -> list[Turn]:
    """Puts each system turn's text at the head of the next user turn, or in a last user turn of its own."""
    folded: list[Turn] = []
    instructions: list[str] = []
    for turn in turns:
        if turn["role"] == "system":
            instructions.append(turn["content"])
        elif turn["role"] == "user":
            folded.append(turn | {"content": "\n\n".join([*instructions, turn["content"]])})
            instructions = []
        else:
            folded.append(turn)
    if instructions:
        folded.append({"role": "user", "content": "\n\n".join(instructions)})
    return folded
