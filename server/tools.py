"""The tools of a request, and the forms in which models call them."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from recipec.schema.errors import RequestError

MAX_TOOLS = 512
ARGUMENTS_MARKER, CALL_ID_MARKER, FUNCTION_OPENER = "[ARGS]", "[CALL_ID]", "<function="
KEY_OPENER = "<arg_key>"
DSML = "\uff5cDSML\uff5c"  # one token, with full-width bars
INVOKE_OPENER, INVOKE_CLOSER = f'<{DSML} invoke name="', f"</{DSML} invoke>"

_INNER_MARKERS = {
    "named": (ARGUMENTS_MARKER, CALL_ID_MARKER),
    "pairs": (KEY_OPENER, "</arg_key>", "<arg_value>", "</arg_value>"),
}
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class CallForm:
    """What follows the opener depends on the kind.

    json:  {"name": ..., "arguments": {...}}, then the closer
    xml:   <function=NAME><parameter=KEY>VALUE</parameter></function>, then the closer
    pairs: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>, then the closer
    bare:  {"name": ..., "parameters": {...}}, which needs no opener at the start of an answer
    array: [{"name": ..., "arguments": {...}}, ...]
    named: NAME[ARGS]{...}
    dsml:  <DSML invoke name="NAME"><DSML parameter name="KEY" string="true">VALUE</DSML parameter></DSML invoke>
           for each call, then the closer
    """

    kind: Literal["json", "xml", "pairs", "bare", "array", "named", "dsml"]
    opener: str
    closer: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *_INNER_MARKERS.get(self.kind, ()))

    def new_call_id(self) -> str:
        # Mistral's templates refuse a past call unless its id has nine letters or digits.
        return secrets.token_hex(5)[:9] if self.kind in ("array", "named") else f"call_{secrets.token_hex(12)}"


DEFAULT_FORM = CallForm("json", "<tool_call>", "</tool_call>")


def call_form_of(template: str) -> CallForm | None:
    """The form in which a chat template writes calls, if it is one that can be parsed."""
    if INVOKE_OPENER in template:
        return CallForm("dsml", f"<{DSML} calls>", f"</{DSML} calls>")
    if "[TOOL_CALLS]" in template:
        return CallForm("named" if ARGUMENTS_MARKER in template else "array", "[TOOL_CALLS]")
    tag = found[1] if (found := re.search(r"<((?:\w+:)?tool_call)>", template)) else None
    if FUNCTION_OPENER in template and "<parameter=" in template:
        return CallForm("xml", f"<{tag or 'tool_call'}>", f"</{tag or 'tool_call'}>")
    if tag and "<invoke" not in template:
        return CallForm("pairs" if KEY_OPENER in template else "json", f"<{tag}>", f"</{tag}>")
    if "<|python_tag|>" in template or re.search(r'"parameters\\?": ', template):
        return CallForm("bare", "<|python_tag|>")
    return None


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON Schema
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may, or must, make."""

    form: CallForm
    tools: Mapping[str, Tool]
    forced: bool
    parallel: bool


def tool_use(
    definitions: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any], parallel: bool, form: CallForm
) -> ToolUse | None:
    """Checks `tools` and `tool_choice`. None: the answer is plain text."""
    if len(definitions) > MAX_TOOLS:
        raise RequestError(f"there are {len(definitions)} tools, and the limit is {MAX_TOOLS}", "tools")
    listed = [_tool(definition, f"tools[{index}]") for index, definition in enumerate(definitions)]
    tools = {tool.name: tool for tool in listed}
    if len(tools) < len(listed):
        raise RequestError("two tools have the same name", "tools")
    match choice:
        case "none":
            return None
        case "auto":
            return ToolUse(form, tools, False, parallel) if tools else None
        case "required":
            if not tools:
                raise RequestError("tool_choice is required, and there are no tools", "tool_choice")
            return ToolUse(form, tools, True, parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in tools:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
            return ToolUse(form, {name: tools[name]}, True, False)
    raise RequestError(
        'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}', "tool_choice"
    )


def _tool(definition: Mapping[str, Any], where: str) -> Tool:
    if definition.get("type", "function") != "function" or not isinstance(definition.get("function"), Mapping):
        raise RequestError(f'{where} must have the form {{"type": "function", "function": {{...}}}}', "tools")
    function = definition["function"]
    name, parameters = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where}.function.name must be 1 to 128 letters, digits or any of _-.:/", "tools")
    if not isinstance(parameters, Mapping | None):
        raise RequestError(f"{where}.function.parameters must be a JSON Schema object", "tools")
    return Tool(name, parameters or {"properties": {}}, function.get("strict") is True)
