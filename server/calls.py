"""Reads tool calls from the head of a text that may still be growing.

A verdict other than `Unfinished` never changes as the text grows, which makes parsing independent of chunking.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from recipec.server.call_values import DECODER, decoded, typed
from recipec.server.tools import (
    ARGUMENTS_MARKER,
    CALL_ID_MARKER,
    DSML,
    FUNCTION_OPENER,
    INVOKE_CLOSER,
    INVOKE_OPENER,
    KEY_OPENER,
    ToolUse,
)

_FUNCTION_CLOSER = "</function>"
_FUNCTION = re.compile(r"<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"(?:\A\s*|</parameter>\s*|\n)<parameter=([^<>\n]+)>")
_CALLED = re.compile(r"([\w.:/-]+)\s*")
_PAIR = r"(?s)<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*"
_INVOKE = re.compile(rf'{INVOKE_OPENER}([^"<>\n]+)">\s*')
_ARGUMENT_OPENER = f'<{DSML} parameter name="'
_ARGUMENT = re.compile(
    rf'(?s){_ARGUMENT_OPENER}([^"\n]+)" string="(true|false)">(.*?)</{DSML} parameter>\s*'
    rf"(?={_ARGUMENT_OPENER}|{INVOKE_CLOSER})"
)
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("name", "type", "parameters", "arguments")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON


class Unfinished(Exception):
    """More text could make this a call."""


class NotACall(Exception):
    """No more text could make this a call."""


def read_calls(text: str, use: ToolUse, last: bool) -> tuple[list[Call], str]:
    """The calls that follow an opener, and the text after them. `last`: the text is complete."""
    text = text.lstrip()
    if use.form.kind == "named" and text[:1] != "[":
        calls, rest = _named_call(text)
    elif use.form.kind == "xml" and text[:1] == "<":
        calls, rest = _xml_call(text, use, last)
    elif use.form.kind == "pairs" and (name := _CALLED.match(text)):
        calls, rest = _pairs_call(name[1], text[name.end() :], use, last)
    elif use.form.kind == "dsml":
        calls, rest = _invocations(text, last)
    else:
        value, rest = _leading_json(text)
        calls = [_call_of(item) for item in (value if isinstance(value, list) and value else [value])]
    closer, ending = use.form.closer, rest.lstrip()
    if not closer:
        return calls, rest
    if ending.startswith(closer):
        return calls, ending.removeprefix(closer)
    if not closer.startswith(ending):
        return calls, rest
    if not last:
        raise Unfinished
    return calls, ""


def read_bare_call(text: str, use: ToolUse) -> tuple[list[Call], str]:
    """With no opener, only the name of a tool tells a call from an answer in JSON."""
    if text[:1] not in "{" or ((key := _FIRST_KEY.match(text)) and key[1] not in _CALL_KEYS):
        raise NotACall
    value, rest = _leading_json(text)
    call = _call_of(value)
    if call.name not in use.tools:
        raise NotACall
    return [call], rest


def _leading_json(text: str) -> tuple[Any, str]:
    if text[:1] not in ("", "{", "["):
        raise NotACall
    try:
        value, end = DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        raise Unfinished from None
    return value, text[end:]


def _call_of(value: object) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise NotACall
    return _call(value["name"], value.get("arguments", value.get("parameters")))


def _call(name: str, arguments: object) -> Call:
    if isinstance(arguments, str):  # as in OpenAI's own form
        return Call(name, arguments)
    try:
        return Call(name, json.dumps({} if arguments is None else arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        raise NotACall from None


def _named_call(text: str) -> tuple[list[Call], str]:
    head, marker, rest = text.partition(ARGUMENTS_MARKER)
    if not marker:
        raise Unfinished
    name = head.partition(CALL_ID_MARKER)[0].strip()
    if not re.fullmatch(r"[^\s\[\]]+", name):
        raise NotACall
    arguments, rest = _leading_json(rest.lstrip())
    return [_call(name, arguments)], rest


def _xml_call(text: str, use: ToolUse, last: bool) -> tuple[list[Call], str]:
    if not (header := _FUNCTION.match(text)):
        may_grow = FUNCTION_OPENER.startswith(text) or re.fullmatch(r"<function=[^<>\n]*", text)
        raise Unfinished if may_grow else NotACall
    name, text = header[1].strip(), text[header.end() :]
    # A value may quote the closing tag, so the real one is that which follows a parameter's own.
    ends = [found.start() for found in re.finditer(_FUNCTION_CLOSER, text)]
    closed = [end for end in ends if not (body := text[:end].rstrip()) or body.endswith("</parameter>")]
    if not closed and not (last and ends):
        raise Unfinished
    end = (closed or ends)[0]
    body = re.sub(r"</parameter>\s*\Z", "", text[:end])
    _, *fields = _PARAMETER.split(body)
    arguments = {
        key.strip(): typed(value.removeprefix("\n").removesuffix("\n"), use.tools.get(name), key.strip())
        for key, value in zip(fields[::2], fields[1::2], strict=True)
    }
    return [_call(name, arguments)], text[end + len(_FUNCTION_CLOSER) :]


def _pairs_call(name: str, text: str, use: ToolUse, last: bool) -> tuple[list[Call], str]:
    """A value may quote its closing tag, so the real one is that which another key or the call's end follows."""
    closer, arguments = use.form.closer, {}
    pair = re.compile(rf"{_PAIR}(?={KEY_OPENER}|{re.escape(closer)}{'|$' * last})")
    while found := pair.match(text):
        key, text = found[1].strip(), text[found.end() :]
        arguments[key] = typed(found[2], use.tools.get(name), key)
    if text.startswith(closer) or (last and arguments and not text):
        return [_call(name, arguments)], text
    raise Unfinished if KEY_OPENER.startswith(text[: len(KEY_OPENER)]) or closer.startswith(text) else NotACall


def _invocations(text: str, last: bool) -> tuple[list[Call], str]:
    """A broken one ends the block, and the whole ones before it stand."""
    call, text = _invocation(text)
    calls = [call]
    while True:
        try:
            call, text = _invocation(text.lstrip())
        except (Unfinished, NotACall) as verdict:
            if isinstance(verdict, Unfinished) and not last:
                raise
            return calls, text
        calls.append(call)


def _invocation(text: str) -> tuple[Call, str]:
    """Under a grammar, one JSON object stands for the parameters."""
    if not (header := _INVOKE.match(text)):
        may_grow = INVOKE_OPENER.startswith(text) or re.fullmatch(rf'{INVOKE_OPENER}[^"<>\n]*"?', text)
        raise Unfinished if may_grow else NotACall
    text = text[header.end() :]
    arguments, text = _leading_json(text) if text.startswith("{") else ({}, text)
    while found := _ARGUMENT.match(text := text.lstrip()):
        arguments[found[1]], text = found[3] if found[2] == "true" else decoded(found[3]), text[found.end() :]
    if text.startswith(INVOKE_CLOSER):
        return _call(header[1], arguments), text.removeprefix(INVOKE_CLOSER)
    in_argument = _ARGUMENT_OPENER.startswith(text[: len(_ARGUMENT_OPENER)])
    raise Unfinished if in_argument or INVOKE_CLOSER.startswith(text) else NotACall
