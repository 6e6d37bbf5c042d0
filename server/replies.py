"""Chunks in the shapes of OpenAI's replies, whole or streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any, ClassVar

from recipec.runtime.messages import FinishReason
from recipec.server.answer import Chunk
from recipec.server.fields import GenerationBody

Json = dict[str, Any]
Arrivals = AsyncIterable[tuple[int, Chunk]]


class Reply(ABC):
    """Choice i answers prompt i // n."""

    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _STREAMED_OBJECT: ClassVar[str]

    def __init__(self, model: str, body: GenerationBody, prompts: Sequence[Sequence[int]]) -> None:
        self._head = {"id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._body = body
        self._prompts = prompts
        self._generated = self._offered = self._accepted = 0

    async def whole(self, arrivals: Arrivals) -> Json:
        chunks: defaultdict[int, list[Chunk]] = defaultdict(list)
        async for index, chunk in arrivals:
            self._count(chunk)
            chunks[index].append(chunk)
        choices = [self._choice(index, own, own[-1].finish_reason, opens=True) for index, own in sorted(chunks.items())]
        return self._envelope(self._WHOLE_OBJECT, choices, opens=True) | {"usage": self._usage()}

    async def streamed(self, arrivals: Arrivals) -> AsyncIterator[Json]:
        options = self._body.stream_options
        opened: set[int] = set()
        async for index, chunk in arrivals:
            self._count(chunk)
            if index in opened and not (chunk.text or chunk.finish_reason or self._body.return_token_ids):
                continue
            choice = self._choice(index, [chunk], chunk.finish_reason, opens=index not in opened)
            event = self._envelope(self._STREAMED_OBJECT, [choice], opens=not opened)
            opened.add(index)
            if options.include_usage:
                event["usage"] = self._usage() if options.continuous_usage_stats else None
            yield event
        if options.include_usage:
            yield self._envelope(self._STREAMED_OBJECT, [], opens=False) | {"usage": self._usage()}

    @abstractmethod
    def _content(self, index: int, text: str, opens: bool) -> Json:
        """The fields of a choice that differ between the endpoints. `opens`: nothing of it has been sent yet."""

    def _envelope(self, kind: str, choices: list[Json], opens: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, index: int, chunks: list[Chunk], finish_reason: FinishReason | None, opens: bool) -> Json:
        content = self._content(index, "".join(chunk.text for chunk in chunks), opens)
        choice = {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = [token for chunk in chunks for token in chunk.token_ids]
        return choice

    def _count(self, chunk: Chunk) -> None:
        self._generated += len(chunk.token_ids)
        self._offered += len(chunk.drafts)
        self._accepted += chunk.accepted

    def _usage(self) -> Json:
        prompt_tokens = sum(map(len, self._prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._offered - self._accepted,
            },
        }


class CompletionReply(Reply):
    _ID_PREFIX = "cmpl"
    _WHOLE_OBJECT = _STREAMED_OBJECT = "text_completion"

    def __init__(
        self, model: str, body: GenerationBody, prompts: Sequence[Sequence[int]], echoes: Sequence[str]
    ) -> None:
        super().__init__(model, body, prompts)
        self._echoes = echoes

    def _content(self, index: int, text: str, opens: bool) -> Json:
        prompt = index // self._body.n
        content: Json = {"text": self._echoes[prompt] + text if opens and self._echoes else text}
        if opens and self._body.return_token_ids:
            content["prompt_token_ids"] = self._prompts[prompt]
        return content


class ChatReply(Reply):
    _ID_PREFIX = "chatcmpl"
    _WHOLE_OBJECT = "chat.completion"
    _STREAMED_OBJECT = "chat.completion.chunk"

    def _content(self, index: int, text: str, opens: bool) -> Json:
        message = {"role": "assistant", "content": text} if opens else {"content": text}
        return {"delta" if self._body.stream else "message": message}

    def _envelope(self, kind: str, choices: list[Json], opens: bool) -> Json:
        envelope = super()._envelope(kind, choices, opens)
        if opens and self._body.return_token_ids:
            envelope["prompt_token_ids"] = self._prompts[0]
        return envelope
