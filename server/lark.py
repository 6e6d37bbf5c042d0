"""An answer's structure as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from recipec.server.structure import Format, Structure
from recipec.server.tools import ARGUMENTS_MARKER, INVOKE_CLOSER, INVOKE_OPENER, Tool, ToolUse

# Where only one text can follow, llguidance would force the tokenizer's split of it, even into an EOS token. It would
# also tokenize all of that text for each mask, which none of its limits counts.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Whitespace is bounded, since a small model that may write any amount of it often writes nothing else.
_JSON_WHITESPACE = r" |\n[ \t]{0,40}"
_GAP = r"/[ \n]{1,4}/?"  # beside a marker
_ANY_TEXT = "/(?s:.*)/"
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def grammar_of(structure: Structure, tokenizer: LLTokenizer) -> str:
    return _Writer(tokenizer).grammar(structure)


class _Writer:
    """Most methods return an expression, and add the rules that it names."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._subgrammars: list[dict[str, str]] = []

    def grammar(self, structure: Structure) -> str:
        start = self._answer(structure)
        if reasoning := structure.reasoning:
            thought = f"{self._through(reasoning.closer)} {_GAP}"
            start = (
                f"{thought} {start}" if reasoning.is_open else f"({self._text(reasoning.opener)} {thought})? {start}"
            )
        source = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._subgrammars]})

    def _answer(self, structure: Structure) -> str:
        use = structure.use
        if use is None:
            assert structure.format
            return self._format(structure.format)
        opener = self._text(use.form.opener)
        call = self._after_opener(use)
        if use.form.kind == "bare":
            opener, separator = f"({opener})?", '"; "'
        else:
            separator = _GAP
        repeats = use.parallel and use.form.kind not in ("array", "dsml")  # which hold all calls after one opener
        calls = self._rule(f"{opener} {call}" + (f" ({separator} {opener} {call})*" if repeats else ""))
        if use.forced:
            return calls
        if structure.format:
            return f"({calls} | {self._format(structure.format)})"
        if use.form.kind == "bare":
            return rf"({calls} | /[^{{\s](?s:.*)/)"
        return f"({self._through(use.form.opener)} {call})* {_ANY_TEXT}"

    def _format(self, given: Format) -> str:
        match given.kind:
            case "json":
                return self._json(given.value, lenient=False)
            case "regex":
                return f"/{regex_to_lark(given.value, use_ascii='dw')}/" if given.value else '""'
            case "choice":
                return self._rule(" | ".join(map(_quoted, given.value)))
            case "grammar":
                self._subgrammars.append({"name": "given", "lark_grammar": any_to_lark(given.value)})
                return "@given"

    def _after_opener(self, use: ToolUse) -> str:
        """A call of any XML form is held to JSON between its tags, since only JSON can be held to a schema."""
        call = self._rule(" | ".join(self._call(tool, use) for tool in use.tools.values()))
        match use.form.kind:
            case "json" | "xml" | "pairs":
                return self._rule(f"{_GAP} {call} {_GAP} {self._text(use.form.closer)}")
            case "array":
                return self._rule(f'{_GAP} "[" {call} ' + (f'(", " {call})* ' if use.parallel else "") + '"]"')
            case "dsml":
                return self._rule(f"({_GAP} {call}){'+' * use.parallel} {_GAP} {self._text(use.form.closer)}")
            case "bare" | "named":
                return call

    def _call(self, tool: Tool, use: ToolUse) -> str:
        schema = {"type": "object", **tool.parameters}
        if "properties" in schema and not _OPEN_ENDED & schema.keys():
            schema["additionalProperties"] = False  # a function takes no arguments but its own
        arguments = self._json(schema, lenient=not tool.strict)
        if use.form.kind == "named":
            return f"{_quoted(tool.name)} {self._text(ARGUMENTS_MARKER)} {arguments}"
        if use.form.kind == "dsml":
            header = self._text(f'{INVOKE_OPENER}{tool.name}">')
            return f"{header} {_GAP} {arguments} {_GAP} {self._text(INVOKE_CLOSER)}"
        key = "parameters" if use.form.kind == "bare" else "arguments"
        # In JSON's own lexemes: the lexer never backtracks, and an answer in JSON may start as a bare call does.
        head = ["{", '"name"', ":", " ", _quoted(tool.name), ",", " ", _quoted(key), ":", " "]
        return " ".join([*map(_quoted, head), arguments, '"}"'])

    def _json(self, schema: Mapping[str, Any], lenient: bool) -> str:
        options = {"whitespace_pattern": _JSON_WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def _through(self, marker: str) -> str:
        """Any text up to the first marker, and the marker: spelt out over any tokens, or with its special tokens."""
        spelt = self._rule(f"{_ANY_TEXT} {_quoted(marker)}", "[lazy]")
        pieces = self._pieces(marker)
        if not any(piece.startswith("<") for piece in pieces):
            return spelt
        lead = _ANY_TEXT
        if not pieces[0].startswith("<"):  # one lexeme, or the free text would swallow the marker's head
            lead = f"LEAD{len(self._rules)}"
            self._rules.append(f"{lead}: {_ANY_TEXT} {pieces.pop(0)}")
        return self._rule(f"{spelt} | {lead} {' '.join(pieces)}")

    def _text(self, marker: str) -> str:
        return " ".join(self._pieces(marker))

    def _pieces(self, marker: str) -> list[str]:
        """Quoted strings and token references: no string in a grammar matches a special token."""
        pieces = []
        for token in self._tokenizer.tokenize_str(marker, parse_special=True):
            if self._tokenizer.is_special_token(token):
                before, _, marker = marker.partition(self._tokenizer.decode_str([token]))
                pieces += [_quoted(before), f"<[{token}]>"]
        return [piece for piece in [*pieces, _quoted(marker)] if piece != '""']

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # which only Lark needs escaped
