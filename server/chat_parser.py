"""Splits a chat answer into reasoning, content and tool calls as it arrives. How it is cut makes no difference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from recipec.server.calls import Call, NotACall, Unfinished, read_bare_call, read_calls
from recipec.server.reasoning import Reasoning
from recipec.server.tools import FUNCTION_OPENER, ToolUse


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ChatParser:
    """Whitespace that only sets off a marker is dropped. A call that is malformed or cut off stays in the content."""

    def __init__(self, reasoning: Reasoning | None, use: ToolUse | None) -> None:
        self.call_count = 0
        self._reasoning = reasoning
        self._use = use
        self._unread = ""
        self._gap = ""  # whitespace that is passed on only if more text of its part follows
        self._trims_start = False
        self._parts = Parts()
        # Each state reads what it can, and returns whether the next one should go on.
        self._state: Callable[[bool], bool] = self._before_reasoning if reasoning else self._before_content

    def add(self, text: str, *, last: bool) -> Parts:
        self._unread += text
        self._parts = Parts()
        while self._state(last):
            pass
        if last and self._state == self._in_content and not self.call_count:
            self._parts.content += self._gap
        return self._parts

    def _before_reasoning(self, last: bool) -> bool:
        assert self._reasoning
        opener, text = self._reasoning.opener, self._unread.lstrip()
        if opener and text.startswith(opener):
            self._unread = text.removeprefix(opener)
        elif opener.startswith(text) and not last:
            return False
        elif not self._reasoning.is_open:
            self._state = self._before_content
            return True
        self._state, self._trims_start = self._in_reasoning, True
        return True

    def _in_reasoning(self, last: bool) -> bool:
        assert self._reasoning
        text, closer = self._read_up_to([self._reasoning.closer], last)
        self._parts.reasoning += self._trimmed(text)
        if closer:
            self._unread = self._unread.removeprefix(closer)
            self._state, self._gap, self._trims_start = self._before_content, "", True
        return bool(closer)

    def _before_content(self, last: bool) -> bool:
        """At the start of the answer and after each call, where a bare call may stand."""
        if self._use and self._use.form.kind == "bare":
            if self.call_count:
                self._unread = self._unread.lstrip("; \t\r\n")
            try:
                self._take(*read_bare_call(self._unread.lstrip(), self._use))
                return True
            except Unfinished:
                if not last:
                    return False
            except NotACall:
                pass
        self._state = self._in_content
        return True

    def _in_content(self, last: bool) -> bool:
        if not self._use:
            text, _ = self._read_up_to([], last)
            self._parts.content += self._started(text)
            return False
        form = self._use.form
        text, opener = self._read_up_to([form.opener, *([FUNCTION_OPENER] if form.kind == "xml" else [])], last)
        self._parts.content += self._trimmed(text)
        if not opener:
            return False
        try:
            self._take(*read_calls(self._unread.removeprefix(form.opener), self._use, last))
            return True
        except Unfinished:
            if not last:
                return False
        except NotACall:
            pass
        self._parts.content += self._trimmed(opener)
        self._unread = self._unread.removeprefix(opener)
        return True

    def _take(self, calls: list[Call], rest: str) -> None:
        assert self._use
        kept = calls if self._use.parallel else calls[: 1 - self.call_count]
        self._parts.calls += kept
        self.call_count += len(kept)
        self._unread, self._state, self._trims_start = rest, self._before_content, True

    def _read_up_to(self, markers: Sequence[str], last: bool) -> tuple[str, str | None]:
        """The text before the first marker, and the marker. That stays unread, as does an ending that may open one."""
        text, marker = self._unread, None
        if hits := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            end, marker = min(hits)
        else:
            starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
            undecided = (at for at in starts if any(marker.startswith(text[at:]) for marker in markers))
            end = len(text) if last else next(undecided, len(text))
        self._unread = text[end:]
        return text[:end], marker

    def _started(self, text: str) -> str:
        if self._trims_start:
            text = text.lstrip()
            self._trims_start = not text
        return text

    def _trimmed(self, text: str) -> str:
        text = self._gap + self._started(text)
        shown = text.rstrip()
        self._gap = text[len(shown) :]
        return shown
