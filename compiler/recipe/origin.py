"""Where a recipe's values came from, and the faults that point there."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from recipec.schema.errors import RecipeError

Key = tuple[str | int, ...]


@dataclass(frozen=True)
class Place:
    file: str  # or the option that gave the value
    line: int | None = None
    folder: Path = Path()  # to which a path in the value is relative

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Fault:
    place: Place
    key: Key
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class FaultyRecipe(RecipeError):
    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: (fault.place.file, fault.place.line or 0))
        super().__init__("\n".join(map(str, self.faults)))


@dataclass(frozen=True)
class Origin:
    """One recipe may gather its keys from several files, and from the command line."""

    name: str
    places: dict[Key, Place] = field(default_factory=dict)

    def place(self, key: Key) -> Place:
        """That of the key, or of its nearest parent if it was left out."""
        known = (key[:length] for length in range(len(key), 0, -1) if key[:length] in self.places)
        return next((self.places[parent] for parent in known), Place(self.name))

    def fault(self, key: Key, complaint: str) -> Fault:
        return Fault(self.place(key), key, f"{dotted(key) or 'the recipe'} {complaint}")

    def error(self, key: Key, complaint: str) -> FaultyRecipe:
        return FaultyRecipe([self.fault(key, complaint)])


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
