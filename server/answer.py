"""One request's answer: the engine's events as text, cut at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass

from recipec.runtime.messages import Emitted, FinishReason, Sampling
from recipec.server.stops import StopStrings
from recipec.server.tokenizer import Detokenizer


@dataclass(frozen=True)
class Chunk:
    """What prefill, or one round, added to an answer."""

    text: str  # may lag behind the tokens, while a character or a stop string is undecided
    token_ids: tuple[int, ...]
    width: int  # of the round's graph; 0 for the token that prefill samples
    drafts: tuple[int, ...]  # offered
    accepted: int  # how many of `token_ids` were drafts
    finish_reason: FinishReason | None


class Answer:
    """Takes tokens one at a time, so that neither the text nor the count depends on how rounds grouped them."""

    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, detokenizer: Detokenizer | None, stops: StopStrings
    ) -> None:
        self.prompt = tuple(prompt)
        self.sampling = sampling
        self.generated = 0
        self._detokenizer = detokenizer
        self._stops = stops

    def add(self, event: Emitted) -> Chunk:
        """If the chunk has a finish reason and the event has none, the caller must cancel the request."""
        text, kept = "", 0
        for token in event.tokens:
            kept += 1
            self.generated += 1
            is_stop_token = event.finish_reason == "stop" and kept == len(event.tokens)
            if self._detokenizer and not is_stop_token:
                text += self._shown(self._detokenizer.add(token))
            if self._stops.found:
                break
        if self._detokenizer and event.finish_reason and not self._stops.found:
            text += self._shown(self._detokenizer.finish())
            text += self._stops.held
        finish_reason = "stop" if self._stops.found else event.finish_reason
        return Chunk(text, event.tokens[:kept], event.width, event.drafts, min(event.accepted, kept), finish_reason)

    def _shown(self, piece: str) -> str:
        return self._stops.add(piece, may_stop=self.generated > self.sampling.min_tokens)
