"""Chat templates, in the dialect of Jinja that checkpoints are written for. They are untrusted, so run sandboxed."""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from recipec.schema.errors import RequestError
from recipec.server.messages import Message, Turn, readings, turns_of
from recipec.server.tool_prompt import with_tools_as_text
from recipec.server.tools import DEFAULT_FORM, CallForm, call_form_of

_ROLES = ("system", "user", "assistant", "tool")
_MAX_CHECKED_ROLES = 16  # each costs a search of the prompt
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_log = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            tree = environment.parse(source)
            self._reads_tools = any(name.name == "tools" for name in tree.find_all(nodes.Name))
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise RequestError(f"the chat template is wrong at line {error.lineno}: {error.message}") from None
        self.source = source
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **special_tokens}

    @cached_property
    def call_form(self) -> CallForm:
        form = call_form_of(self.source) if self._reads_tools else DEFAULT_FORM
        if form is None:
            _log.warning("this chat template's form of tool calls is unknown; unforced calls may stay in the content")
        return form or DEFAULT_FORM

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        return turns_of(messages, self._separator)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], tools: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        if "messages" in variables:
            raise RequestError("chat_template_kwargs may not set messages", "chat_template_kwargs")
        given, faults = self.turns(messages), []
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            switch = {"enable_thinking": False} if effort == "none" else {}
            variables = {**switch, **variables, "reasoning_effort": self._efforts[effort]}
        if tools and self._reads_tools:
            variables = {**variables, "tools": tools}
        elif tools:
            given = with_tools_as_text(given, tools)
        for turns in readings(given):
            try:
                prompt = self._template.render({**self._defaults, **variables, "messages": turns})
            except Exception as error:  # a template is a program, and can fail in any way
                faults.append(error)
            else:
                self._check_roles(turns, prompt)
                return prompt
        raise RequestError(f"the chat template refused these messages: {faults[0]}", "messages")

    @cached_property
    def _separator(self) -> str:
        """Between text parts: what the template itself puts there, if it reads parts as Qwen3.5's does."""
        parts = self._sample([{"type": "text", "text": text} for text in "ab"])
        return next((gap for gap in ("", "\n\n") if parts and parts == self._sample(f"a{gap}b")), "\n")

    @cached_property
    def _efforts(self) -> dict[str, str]:
        """The nearest to each that the template takes, and of two the higher. Qwen3.8's refuses "high"."""
        taken = [effort for effort in reversed(_EFFORTS) if self._sample("a", reasoning_effort=effort)]
        return {
            effort: min(taken, key=lambda other: abs(_EFFORTS.index(other) - rank), default=effort)
            for rank, effort in enumerate(_EFFORTS)
        }

    def _sample(self, content: object, **variables: str) -> str | None:
        """The prompt for one user turn, unless the template refuses it."""
        try:
            return self._template.render(self._defaults, **variables, messages=[{"role": "user", "content": content}])
        except Exception:
            return None

    def _check_roles(self, turns: Sequence[Turn], prompt: str) -> None:
        """Some templates write any role, and others, such as Qwen's, pass over those that they do not know."""
        unusual = {turn["role"]: turn["content"].strip() for turn in turns if turn["role"] not in _ROLES}
        for role, content in itertools.islice(unusual.items(), _MAX_CHECKED_ROLES):
            if f"'{role}'" not in self.source and f'"{role}"' not in self.source and content not in prompt:
                raise RequestError(
                    f"the chat template leaves out turns with the role {role!r}; use one of {', '.join(_ROLES)}",
                    "messages",
                )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.expect("name:generation")
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
