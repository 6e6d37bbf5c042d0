"""A ring of what all requests have recently generated, from which any of them can draft."""

from collections.abc import Sequence
from dataclasses import dataclass

from recipec.schema.records import HISTORY_TOKENS

RING_TOKENS = 65536
MATCH_LENGTHS = (8, 4)  # tokens, the preferred first


@dataclass(frozen=True)
class Continuation:
    match: int  # one of MATCH_LENGTHS
    tokens: list[int]


@dataclass(slots=True, eq=False)
class _Entry:
    token: int
    keys: list[tuple[int, ...]]  # the n-grams of its own response that it followed
    following: "_Entry | None" = None  # in its own response, however others were interleaved with it


class History:
    def __init__(self, size: int = RING_TOKENS) -> None:
        self._ring: list[_Entry | None] = [None] * size
        self._added = 0
        self._latest: dict[tuple[int, ...], _Entry] = {}  # by n-gram: what followed its most recent occurrence
        self._tails: dict[
            int, tuple[tuple[int, ...], _Entry | None]
        ] = {}  # by open response: its last tokens and entry

    def extend(self, response: int, tokens: Sequence[int]) -> None:
        recent, last = self._tails.get(response, ((), None))
        for token in tokens:
            entry = _Entry(token, [recent[-length:] for length in MATCH_LENGTHS if len(recent) >= length])
            self._overwrite_oldest(entry)
            self._latest.update(dict.fromkeys(entry.keys, entry))
            if last:
                last.following = entry
            recent, last = (*recent, token)[-max(MATCH_LENGTHS) :], entry
        self._tails[response] = recent, last

    def end(self, response: int) -> None:
        self._tails.pop(response, None)

    def find(self, text: Sequence[int]) -> Continuation | None:
        """What followed the text's ending before. The text may be a prompt: looking adds nothing to the ring."""
        for length in MATCH_LENGTHS:
            if len(text) >= length and (entry := self._latest.get(tuple(text[-length:]))):
                tokens: list[int] = []
                while entry and len(tokens) < HISTORY_TOKENS:
                    tokens.append(entry.token)
                    entry = entry.following
                return Continuation(length, tokens)
        return None

    def _overwrite_oldest(self, entry: _Entry) -> None:
        place = self._added % len(self._ring)
        if oldest := self._ring[place]:
            for key in oldest.keys:
                if self._latest.get(key) is oldest:
                    del self._latest[key]
        self._ring[place] = entry
        self._added += 1
