"""Answers and their taps. Whenever the writer is stopped, whole answers remain."""

import json
import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

ITEM_BYTES = 2  # bfloat16


@dataclass(frozen=True)
class Answer:
    """Each token but the last has a row. The tokens start where the drafter's window does, if the prompt is longer."""

    tokens: list[int]
    prompt: int  # how many of them are the prompt's
    greedy: bool
    earlier: list[int] = field(default_factory=list)  # the prompt's tokens before the window

    @property
    def whole_prompt(self) -> tuple[int, ...]:
        return (*self.earlier, *self.tokens[: self.prompt])

    @property
    def anchors(self) -> int:
        """Generated tokens that another follows, at each of which a round could start."""
        return len(self.tokens) - 1 - self.prompt


class Store:
    """The tokens are in one file. The rows are in another, or else in `resident` [row, column] on the device.

    A GPU writes rows faster than most disks take them, and computes them again faster still. So answers whose rows are
    gone are `lost`, and must be added again, in order and before any other. Those past `limit` bytes are dropped.
    """

    def __init__(self, stem: Path, columns: int, limit: float = torch.inf, resident: Tensor | None = None) -> None:
        self._index, self._file = stem.with_suffix(".jsonl"), stem.with_suffix(".bin")
        self._columns, self.resident = columns, resident
        for path in (self._index, self._file):
            path.touch()
        self.answers: list[Answer] = []
        self.lost: deque[Answer] = deque()
        self.size = self.anchors = 0  # bytes of rows; of all answers
        written, wanted, listed = self._file.stat().st_size if resident is None else 0, 0, 0
        for line in self._index.read_bytes().split(b"\n")[:-1]:
            answer = Answer(**json.loads(line))
            if wanted + self._bytes(answer) <= written:
                self._count(answer)
            elif wanted < limit:
                self.lost.append(answer)
            else:
                break
            wanted, listed = wanted + self._bytes(answer), listed + len(line) + 1
        self._cut(listed)

    def add(self, answer: Answer, rows: Tensor) -> None:
        assert rows.shape == (len(answer.tokens) - 1, self._columns)
        if self.resident is None:
            with self._file.open("ab") as file:
                file.write(rows.cpu().view(torch.int16).numpy().data)
        else:
            self.resident[self._length : self._length + len(rows)] = rows
        if self.lost:
            awaited = self.lost.popleft()
            assert answer == awaited
        else:
            with self._index.open("a") as file:
                file.write(json.dumps(vars(answer)) + "\n")
        self._count(answer)

    def clear(self) -> None:
        self.answers, self.size, self.anchors = [], 0, 0
        self._cut(0)

    def rows(self) -> Tensor:
        """[row, column]. A file's are mapped, so that they need not fit in memory."""
        if self.resident is not None:
            return self.resident[: self._length]
        values = torch.from_file(str(self._file), shared=True, size=self.size // ITEM_BYTES, dtype=torch.bfloat16)
        return values.view(-1, self._columns)

    @property
    def _length(self) -> int:
        return self.size // ITEM_BYTES // self._columns

    def _bytes(self, answer: Answer) -> int:
        return (len(answer.tokens) - 1) * self._columns * ITEM_BYTES

    def _count(self, answer: Answer) -> None:
        self.answers.append(answer)
        self.size += self._bytes(answer)
        self.anchors += answer.anchors

    def _cut(self, listed: int) -> None:
        os.truncate(self._index, listed)
        os.truncate(self._file, self.size)
