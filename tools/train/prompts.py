"""What the target is asked: a workload's prompts over and over, or questions and documents that it writes itself."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from recipec.runtime.bundle import Bundle
from recipec.runtime.messages import Sampling, Started
from recipec.schema.errors import RecipecError, RequestError
from recipec.schema.manifest import CHAT_TEMPLATE_FILE
from recipec.server.text.messages import Message
from recipec.server.text.prompts import Processor
from recipec.tools.bench.requests import Preparer
from recipec.tools.bench.workload import Conversation, Workload
from recipec.tools.train import themes
from recipec.tools.train.store import Answer

ANSWER_TOKENS = 512  # at most

_QUESTION_TOKENS = 96
_HELD_OUT = 32  # prompts, at most; each is answered once greedily and once by sampling
_HELD_OUT_SHARE = 10  # one prompt in so many
_GREEDY_SHARE = 4
_GREEDY_TOKENS = 256  # of a self-written question's greedy answer, which by then often goes round in a loop
_COOLER = 0.75  # of the usual temperature
_DOCUMENT_SHARE, _FOREIGN_SHARE = 0.3, 0.2  # of what the model begins; of those
_DOCUMENT_TOKENS, _FOREIGN_TOKENS = 480, 48
# They stand in for people's texts, so they should be sane. Top-p would slow every step, by a sweep of flat rows.
_FOR_QUESTIONS, _FOR_DOCUMENTS = Sampling(top_k=80), Sampling(temperature=0.85, top_k=50)
_WORD_TRIES, _WORD_LETTERS = 20, 4  # at most, and at least

Then = Callable[[tuple[int, ...]], None]  # hears a prompt


@dataclass(frozen=True)
class Ask:
    prompt: tuple[int, ...]
    sampling: Sampling
    use: Literal["training", "held_out", "question"]
    then: Callable[[list[int]], None] | None = None  # hears the output


def usual_sampling(bundle: Bundle) -> Sampling:
    """The checkpoint's, less its penalties: with those, a distribution would not follow from one position's row."""
    defaults: dict[str, Any] = bundle.manifest.serving.sampling_defaults
    filters = {key: defaults[key] for key in ("top_k", "top_p", "min_p") if key in defaults}
    return Sampling(max_tokens=ANSWER_TOKENS, temperature=defaults.get("temperature") or 1.0, **filters)


class Prompts:
    """An endless supply. `asked` says how far it has come. A resumed run gives it back, with its answers."""

    def __init__(
        self,
        bundle: Bundle,
        text: Processor,
        started: Started,
        workload: Workload | None,
        has_own_template: bool,
        asked: int,
        trained: Sequence[Answer],
        held_out: Sequence[Answer],
    ) -> None:
        self.asked = asked
        self.unusable: dict[str, str] = {}  # why, by file and line
        self._text, self._started, self._sampling = text, started, usual_sampling(bundle)
        self._preparer = Preparer(bundle, text, started, has_own_template, max_tokens=1)
        has_template = has_own_template or CHAT_TEMPLATE_FILE in bundle.manifest.files
        self._is_chat = has_template and text.optional_tokenizer is not None
        self._due: deque[Ask] = deque()
        self._seeds, self._turns, self._pairs = itertools.count(asked << 16), itertools.count(), itertools.count()
        self._held_out = {answer.whole_prompt for answer in held_out}
        self._trained = {hash(answer.whole_prompt) for answer in trained}  # of those that the model wrote
        self._workload = workload
        if not workload and self._is_chat and (least := len(self._chat("?"))) >= started.context - 1:
            raise RecipecError(f"a chat takes {least} tokens, and the context is {started.context}; raise that")
        self._conversations, set_aside = self._split(workload) if workload else ([], [])
        # None stands for a question that is yet to be written.
        wanted: Sequence[tuple[int, ...] | None] = set_aside if workload else [None] * _HELD_OUT
        self._owed = deque(wanted[-(-len(held_out) // 2) :])

    def take(self) -> Ask:
        first = self.asked
        while not self._due:
            if self._workload and self.asked - first > len(self._conversations):
                raise self._too_few(self._workload)
            if self._owed and next(self._turns) % _HELD_OUT_SHARE == 0:
                self._hold_out(self._owed.popleft())
            elif self._workload:
                conversation = self._conversations[self.asked % len(self._conversations)]
                self._converse(conversation, list(conversation.messages), conversation.cuts, self._is_greedy())
                self.asked += 1
            else:
                self._invent(self._answer_twice, is_held_out=False)
        return self._due.popleft()

    def take_held_out(self) -> Ask:
        """Or the question that leads to one."""
        while not (ask := next((own for own in self._due if own.use == "held_out"), None)):
            if self._workload and not self._owed:
                raise RecipecError(
                    f"no prompt that was held out of {self._workload.name} got an answer of two tokens; check the chat "
                    "template, or give more --prompts"
                )
            self._hold_out(self._owed.popleft() if self._owed else None)
            if not self._workload:
                return self._due.pop()
        self._due.remove(ask)
        return ask

    def _split(self, workload: Workload) -> tuple[list[Conversation], list[tuple[int, ...]]]:
        rest = random.Random(0).sample(workload.conversations, len(workload.conversations))
        wanted = min(_HELD_OUT, max(1, len(rest) // _HELD_OUT_SHARE))
        held_out: list[tuple[int, ...]] = []
        while rest and len(held_out) < wanted:
            conversation = rest.pop()
            prompt = self._prompt(conversation, conversation.messages[: conversation.cuts[0]])
            if prompt and len(prompt) + 2 <= self._started.context:  # room for an anchor and a token after it
                held_out.append(prompt)
        if not rest:
            raise self._too_few(workload)
        self._held_out.update(held_out)
        return rest, held_out

    def _too_few(self, workload: Workload) -> RecipecError:
        cause = "".join(f"; {origin}: {why}" for origin, why in itertools.islice(self.unusable.items(), 1))
        return RecipecError(
            f"{workload.name} needs two different prompts that can be sent, since one is held out, and should have "
            f"thousands{cause}"
        )

    def _is_greedy(self) -> bool:
        """A second pass through a workload would get the same greedy answers."""
        return self.asked % _GREEDY_SHARE == 1 and self.asked < len(self._conversations)

    def _policy(self, greedy: bool) -> Sampling:
        return replace(self._sampling, seed=next(self._seeds), temperature=0 if greedy else self._sampling.temperature)

    def _hold_out(self, prompt: tuple[int, ...] | None) -> None:
        if prompt is None or (not self._workload and hash(prompt) in self._trained):
            return self._invent(self._hold_out, is_held_out=True)
        self._held_out.add(prompt)
        self._due += [Ask(prompt, self._policy(greedy), "held_out") for greedy in (False, True)]

    def _train_on(self, prompt: tuple[int, ...], greedy: bool, then: Callable[[list[int]], None] | None) -> None:
        if prompt not in self._held_out:
            self._due.append(Ask(prompt, self._policy(greedy), "training", then))

    def _prompt(self, conversation: Conversation, messages: Sequence[Message | None]) -> tuple[int, ...] | None:
        request = self._preparer.prepare(0, conversation, messages).request
        if request.error:
            self.unusable[conversation.origin] = request.error
        return None if request.error else tuple(request.prompt_ids)

    def _converse(
        self, conversation: Conversation, messages: list[Message | None], cuts: Sequence[int], greedy: bool
    ) -> None:
        """Asks each turn when the one before has been answered. The file's own answers, if any, stay in the prompts."""

        def go_on(answer: list[int]) -> None:
            if messages[cuts[0]] is None:
                messages[cuts[0]] = {"role": "assistant", "content": self._preparer.decode(answer) or ""}
            self._converse(conversation, messages, cuts[1:], greedy)

        if prompt := self._prompt(conversation, messages[: cuts[0]]):
            self._train_on(prompt, greedy, go_on if cuts[1:] else None)

    def _invent(self, then: Then, is_held_out: bool) -> None:
        chance = random.Random(next(self._seeds))
        self.asked += 1
        if self._is_chat and chance.random() < _DOCUMENT_SHARE:
            self._write_document(chance, then, is_held_out)
        else:
            self._finish_question(self._themed(themes.QUESTIONS if self._is_chat else themes.DOCUMENTS, chance), then)

    def _answer_twice(self, prompt: tuple[int, ...]) -> None:
        """A prefill takes a program of its own, so a question that is used once would leave lanes empty."""
        if prompt not in self._held_out:
            self._trained.add(hash(prompt))
            usual, other = self._policy(greedy=False), self._policy(greedy=next(self._pairs) % 2 == 0)
            most = ANSWER_TOKENS if other.temperature else min(_GREEDY_TOKENS, ANSWER_TOKENS)
            other = replace(other, temperature=other.temperature * _COOLER, max_tokens=most)
            self._due += [Ask(prompt, policy, "training") for policy in (usual, other)]

    def _write_document(self, chance: random.Random, then: Then, is_held_out: bool) -> None:
        is_foreign = chance.random() < _FOREIGN_SHARE
        opening = self._themed(themes.FOREIGN_DOCUMENTS if is_foreign else themes.DOCUMENTS, chance)
        task = chance.choice(themes.FOREIGN_TASKS if is_foreign else themes.TASKS)

        def written(tokens: list[int]) -> None:
            text = opening + self._decoded(tokens)
            text = text[: text.rfind(".") + 1] or text
            (self._ask if task.endswith("{text}") else self._finish_question)(task.format(text=text), then)

        most = min(_FOREIGN_TOKENS if is_foreign else _DOCUMENT_TOKENS, self._started.context // 4) or 1
        policy = replace(_FOR_DOCUMENTS, max_tokens=most, min_tokens=most // 2, seed=next(self._seeds))
        start = self._usable(self._encoded(opening, is_first=True))
        self._due.append(Ask(start, policy, "question" if is_held_out else "training", written))

    def _finish_question(self, opening: str, then: Then) -> None:
        """A chat model is given a user's turn that has only begun, and finishes it. Another just starts a text."""
        start = self._usable((self._turn_start if self._is_chat else ()) + self._encoded(opening, not self._is_chat))

        def written(tokens: list[int]) -> None:
            if self._is_chat:
                self._ask(opening + self._decoded(tokens), then)
            else:
                then((*start, *(token for token in tokens if token not in self._started.eos_token_ids)))

        most = min(_QUESTION_TOKENS, self._started.context // 4) or 1
        policy = replace(_FOR_QUESTIONS, max_tokens=most, seed=next(self._seeds))
        self._due.append(Ask(start, policy, "question", written))

    def _ask(self, question: str, then: Then) -> None:
        try:
            prompt = self._chat(question)
        except RequestError:
            return
        if len(prompt) < self._started.context:
            then(prompt)

    def _usable(self, start: tuple[int, ...]) -> tuple[int, ...]:
        if 0 < len(start) < self._started.context // 2:
            return start
        return (random.Random(next(self._seeds)).randrange(self._started.vocabulary),)

    def _themed(self, openings: Sequence[str], chance: random.Random) -> str:
        opening = chance.choice(openings)
        if "{}" not in opening:
            return opening
        pieces = (self._decoded([chance.randrange(self._started.vocabulary)]).strip() for _ in range(_WORD_TRIES))
        word = next((own for own in pieces if len(own) >= _WORD_LETTERS and own.isalpha()), "this")
        return opening.format(word.capitalize() if opening.startswith("{}") else word)

    @cached_property
    def _turn_start(self) -> tuple[int, ...]:
        """What the chat template puts before the user's first word."""
        one, other = self._chat("x"), self._chat("y")
        return one[: next((at for at, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1), 0)]

    def _encoded(self, text: str, is_first: bool) -> tuple[int, ...]:
        return tuple(self._text.plain_prompt(text, is_first).tokens) if self._text.optional_tokenizer else ()

    def _decoded(self, tokens: Sequence[int]) -> str:
        return self._preparer.decode([token for token in tokens if token not in self._started.eos_token_ids]) or ""

    def _chat(self, question: str) -> tuple[int, ...]:
        return tuple(self._text.chat_prompt([{"role": "user", "content": question}], {}).tokens)
