"""Cuts stored answers into runs of neighbouring anchors, which share their context and the target's distributions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recipec.tools.train.design import Design
from recipec.tools.train.store import Store


class Layout(NamedTuple):
    runs: int
    anchors: int  # of each
    before: int | None  # positions of context before its first anchor; None: as many as the batch needs


@dataclass(frozen=True)
class Batch:
    """Every tensor starts with one dimension of runs. A run's *span* is its anchors and what their drafts reach."""

    drafts: int  # of each anchor: all of a block's, or the first
    taps: Tensor  # [position, taps x hidden], of a context that ends with the last anchor
    firsts: Tensor  # []: the position at which the text starts, or 0
    tokens: Tensor  # [span + 1], from the first anchor on
    embeddings: Tensor  # [span, hidden], of those
    finals: Tensor  # [span, hidden]: what the target's head read, to predict the next of `tokens`
    known: Tensor  # [span]; False past the answer's end
    greedy: Tensor  # []

    @property
    def anchors(self) -> int:
        return self.known.shape[1] + 1 - self.drafts

    @property
    def tensors(self) -> list[Tensor]:
        return [own for own in vars(self).values() if isinstance(own, Tensor)]


class Batches:
    """The host picks the runs, and never waits for the device."""

    def __init__(
        self, store: Store, design: Design, embedding: Tensor, layout: Layout, device: torch.device, room: int = 0
    ) -> None:
        """The rows move to the device if they fit in `room` bytes."""
        self.answers, self.layout = store.answers, layout
        self._design, self._embedding, self._device = design, embedding, device
        self._rows = store.rows().to(device) if store.size <= room else store.rows()
        lengths = np.array([len(answer.tokens) for answer in self.answers])
        self._tokens = np.fromiter(chain.from_iterable(own.tokens for own in self.answers), np.int64, lengths.sum())
        self._first_token = lengths.cumsum() - lengths
        self._first_row, self._last = self._first_token - np.arange(len(lengths)), lengths - 1
        self._prompts = np.array([answer.prompt for answer in self.answers])
        self._greedy = np.array([answer.greedy for answer in self.answers])
        self._anchors_so_far = (self._last - self._prompts).cumsum()

    def token_counts(self, vocabulary: int) -> NDArray[np.int64]:
        """The answers that have each token. So a loop counts once, and a prompt not at all."""
        counts = np.zeros(vocabulary, np.int64)
        for first, prompt, last in zip(self._first_token, self._prompts, self._last, strict=True):
            counts[self._tokens[first + prompt : first + last + 1]] += 1
        return counts

    def anchor_rows(self, index: int) -> Tensor:
        first = self._first_row[index]
        return self._rows[first + self._prompts[index] : first + self._last[index]].to(self._device)

    def random(self, drafts: int, chance: np.random.Generator) -> Batch:
        """Each run is centred on a random anchor, and then moved to lie within its answer."""
        drawn, length = chance.integers(self._anchors_so_far[-1], size=self.layout.runs), self.layout.anchors
        answers = np.searchsorted(self._anchors_so_far, drawn, side="right")
        last, centres = self._last[answers], self._last[answers] - (self._anchors_so_far[answers] - drawn)
        starts = np.maximum(np.minimum(centres - length // 2, last - length), self._prompts[answers])
        return self._batch(answers, starts, drafts)

    def covering(self) -> Iterator[Batch]:
        """All anchors of all answers in order, with whole blocks. Runs that know nothing fill the last batch."""
        runs, length = self.layout.runs, self.layout.anchors
        spans = enumerate(zip(self._prompts, self._last, strict=True))
        starts = [(index, start) for index, (prompt, last) in spans for start in range(prompt, last, length)]
        starts += [(0, self._last[0])] * (-len(starts) % runs)
        for own in np.reshape(starts, (-1, runs, 2)):
            yield self._batch(own[:, 0], own[:, 1], self._design.block.drafts)

    def _batch(self, answers: NDArray[np.int64], starts: NDArray[np.int64], drafts: int) -> Batch:
        before = self.layout.before or min(self._design.reach, int(starts.max()))
        context, span = before + self.layout.anchors, self.layout.anchors + drafts - 1
        positions, last = starts[:, None] + np.arange(-before, span + 1), self._last[answers, None]
        places = self._first_row[answers, None] + positions[:, :-1].clip(0, last - 1)
        tokens = self._tokens[self._first_token[answers, None] + positions[:, before:].clip(0, last)]
        hidden = self._design.target.hidden
        return Batch(
            drafts=drafts,
            taps=self._gathered(self._rows[:, :-hidden], places[:, :context]),
            firsts=self._sent(torch.from_numpy((before - starts).clip(0))),
            tokens=self._sent(torch.from_numpy(tokens)),
            embeddings=self._gathered(self._embedding, tokens[:, :-1]),
            finals=self._gathered(self._rows[:, -hidden:], places[:, before:]),
            known=self._sent(torch.from_numpy(positions[:, before:-1] < last)),
            greedy=self._sent(torch.from_numpy(self._greedy[answers])),
        )

    def _gathered(self, table: Tensor, places: NDArray[np.int64]) -> Tensor:
        index = torch.from_numpy(places.flatten())
        if table.device.type != "cpu":
            return table[self._sent(index)].view(*places.shape, -1)
        rows = torch.empty(len(index), table.shape[1], dtype=table.dtype, pin_memory=self._device.type == "cuda")
        return self._sent(torch.index_select(table, 0, index, out=rows)).view(*places.shape, -1)

    def _sent(self, values: Tensor) -> Tensor:
        """A copy from pageable memory would wait for all that the device has queued."""
        return (values.pin_memory() if self._device.type == "cuda" else values).to(self._device, non_blocking=True)
