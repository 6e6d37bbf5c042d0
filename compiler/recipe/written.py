"""A recipe's YAML as plain values, with the line of each."""

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from recipec.compiler.recipe.origin import Fault, FaultyRecipe, Key, Origin, Place
from recipec.schema.errors import RecipeError

MAX_BYTES = 65_536
MAX_VALUES = 10_000  # with aliases expanded
MAX_DEPTH = 16

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")


@dataclass(frozen=True)
class Written:
    """A recipe before any of its values is checked.

    Scalars stay text, since YAML's guesses spoil a revision such as 0123; only those under `config` are typed.
    """

    fields: Any
    origin: Origin
    faults: tuple[Fault, ...] = ()  # that did not stop the reading


def read_file(path: Path) -> Written:
    root, reader = _compose(_read_text(path), str(path)), _NodeReader(Origin(str(path)), path.parent)
    return Written(None if root is None else reader.value(root, ()), reader.origin, tuple(reader.faults))


def read_value(text: str, key: Key, name: str) -> Written:
    """A recipe that has one key, whose value is this YAML."""
    if len(text) > MAX_BYTES or len(key) > MAX_DEPTH:
        raise RecipeError(f"{name[:60]} is too large for a recipe")
    places = {key[:length]: Place(name) for length in range(1, len(key) + 1)}
    root, reader = _compose(text, name), _NodeReader(Origin(name, places), folder=None)
    fields = None if root is None else reader.value(root, key)
    for part in reversed(key):
        fields = {part: fields}
    return Written(fields, reader.origin, tuple(reader.faults))


def decode_text(data: bytes) -> str:
    """UTF-8, or whatever a byte order mark announces."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def _compose(text: str, name: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(text, _ShallowLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(name, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _unreadable(name, line, "this line holds a control character; a recipe is YAML text") from None
    except RecursionError:
        raise _unreadable(name, None, f"the recipe is nested more than {MAX_DEPTH} deep") from None
    except (ValueError, OverflowError):  # from PyYAML's own chr() and int()
        raise _unreadable(name, None, "this is not valid YAML (an escape or a version is out of range)") from None
    return root


def _unreadable(name: str, line: int | None, message: str) -> FaultyRecipe:
    return FaultyRecipe([Fault(Place(name, line), (), message)])


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise RecipeError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a recipe; give a YAML file")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _unreadable(str(path), line, "this line is not UTF-8 text; save the recipe as UTF-8") from None
    # Text pasted from a web page brings no-break spaces, and editors leave tabs at the ends of lines.
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r\n?|\n", text.replace("\xa0", " ")))


def _syntax_error(name: str, text: str, error: yaml.MarkedYAMLError) -> RecipeError:
    mark = error.problem_mark
    if mark is None or (mark.index >= len(text.rstrip()) and error.context_mark):
        mark = error.context_mark  # an unclosed quote or bracket is only noticed at the end of the file
    line = text.count("\n", 0, mark.index) if mark else 0  # YAML's own count also breaks at U+0085 and U+2028
    if "\t" in text.split("\n")[line]:
        return _unreadable(name, line + 1, "this line holds a tab, which YAML does not allow; use spaces")
    reason = ", ".join(filter(None, (error.context, error.problem)))
    return _unreadable(name, line + 1, f"this is not valid YAML ({reason}); check the indentation and colons")


class _ShallowLoader(yaml.SafeLoader):
    """Stops at deep brackets, on which PyYAML's scanner takes quadratic time."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_more_tokens()


class _NodeReader:
    def __init__(self, origin: Origin, folder: Path | None) -> None:
        """`folder` is that of the file, if the text came from one."""
        self.origin = origin
        self.faults: list[Fault] = []
        self._folder = folder
        self._values = 0

    def value(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self.origin.error(key[:1], f"expands beyond {MAX_VALUES} values or {MAX_DEPTH} levels")
        if node.tag not in _PLAIN_TAGS:
            raise self.origin.error(key, f"has the tag {node.tag.replace(_TAG, '!!')}; use a plain value")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            self.origin.places.update({(*key, index): self._place(item) for index, item in enumerate(node.value)})
            return [self.value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag == _TAG + "null":
            return None
        return _config_scalar(node) if key[1:2] == ("config",) else node.value.strip()

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            place = self._place(name_node)
            if name_node.tag == _TAG + "merge" and isinstance(value_node, yaml.MappingNode):
                merged = self.value(value_node, key, depth) | merged
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise _unreadable(place.file, place.line, "a key must be a plain word")
            name = name_node.value
            first = self.origin.place((*key, name))
            self.origin.places[*key, name] = place
            if name in own:
                advice = f"keep this one or the one on line {first.line}" if first.line else "keep one"
                self.faults.append(self.origin.fault((*key, name), f"is repeated; {advice}"))
            own[name] = self.value(value_node, (*key, name), depth)
        return merged | own

    def _place(self, node: yaml.Node) -> Place:
        name = self.origin.name
        return Place(name) if self._folder is None else Place(name, node.start_mark.line + 1, self._folder)


def _config_scalar(node: yaml.Node) -> Any:
    """What the value would be in config.json. PyYAML by itself reads 1e-5 as text."""
    text = node.value.strip()
    if len(text) < 32 and _NUMBER.fullmatch(text):
        digits = text.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if node.tag == _TAG + "bool":
        return text.lower() in ("true", "yes", "on")
    return json.loads(text.lower()) if text.lower() in ("true", "false") else text
