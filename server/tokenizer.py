"""Text to tokens, and tokens back to text as they arrive."""

import bisect
import itertools
import re
from collections.abc import Sequence

import tokenizers

from recipec.schema.errors import BundleError, RequestError

_UNFINISHED = "\ufffd"  # what the bytes of an unfinished character decode to
_CHARACTER_TOKENS = 4  # the most that one UTF-8 character can span
_LONG_WAIT = 16  # tokens
_SLICE_CHARACTERS = 1 << 16

# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, definition: bytes) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # the library has no class of its own
            raise BundleError(f"the bundle's tokenizer cannot be loaded: {error}") from None
        # Some checkpoints are published with the settings of their last training run.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token: entry.content for token, entry in added.items() if entry.special}
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool, context: int | None = None) -> list[int]:
        self._check(text, context)
        return self._encode(text, add_special_tokens)

    def encode_marked(
        self, text: str, marks: Sequence[int], *, add_special_tokens: bool, context: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The tokens, and for each mark, which counts characters, how many of them lie wholly before it."""
        self._check(text, context)
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)

        def end(index: int) -> int:
            return (encoding.token_to_chars(index) or (0, 0))[1]  # an added special token has no place in the text

        return list(encoding.ids), [bisect.bisect_right(range(len(encoding)), mark, key=end) for mark in marks]

    def _check(self, text: str, context: int | None) -> None:
        """A text that is far too long for `context` is refused early: a megabyte takes seconds and 300 MB to encode."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}", "prompt") from None
        if context is not None and len(text) > max(_SLICE_CHARACTERS, 8 * context):
            slices = (text[start : start + _SLICE_CHARACTERS] for start in range(0, len(text), _SLICE_CHARACTERS))
            counts = itertools.accumulate(len(self._encode(part, False)) for part in slices)
            if any(count > 2 * context for count in counts):  # the margin is for the tokens that the cuts add
                raise RequestError(
                    f"the prompt has {len(text)} characters, far more than fit in the context of {context} tokens",
                    "prompt",
                    "context_length_exceeded",
                )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form releases the interpreter's lock.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def entries(self, tokens: Sequence[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._tokenizer.id_to_token(token) or "" for token in tokens]

    def shows(self, token: int, skip_special_tokens: bool, markers: Sequence[str] = ()) -> bool:
        """Whether a token adds to the text, as those of `markers` do. A model may have more ids than its tokenizer."""
        if skip_special_tokens and token in self._special:
            return any(self._special[token] in marker for marker in markers)
        return self._tokenizer.id_to_token(token) is not None

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Where each token starts in `text`, which may lack the special tokens that were added at its ends."""
        detokenizer = Detokenizer(self, skip_special_tokens=False)
        pieces = [detokenizer.add(token) for token in tokens]
        lead = max(0, "".join(pieces).find(text))
        starts = itertools.accumulate(map(len, pieces[:-1]), initial=-lead)
        return [min(max(start, 0), len(text)) for start in starts]

    def _find_bytes(self, token: int) -> bytes:
        alone, entry = self.decode([token]), self._tokenizer.id_to_token(token) or ""
        if _UNFINISHED in alone:
            if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", entry):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in entry):
                return bytes(_BYTE_OF[character] for character in entry)
        return self.decode([token, token]).removeprefix(alone).encode()  # the first may lose its opening space


class Detokenizer:
    """Gives each token's text once later tokens cannot change it.

    A token's text depends on its neighbours: a character may span tokens, and SentencePiece drops the space that
    opens a text. So new tokens are decoded behind the last settled ones, whose text is then taken off.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        continues: Sequence[int] = (),
        skip_special_tokens: bool = True,
        markers: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._markers = markers
        self._waiting: list[int] = []
        tail = [token for token in continues[-_LONG_WAIT:] if tokenizer.shows(token, skip_special_tokens)]
        endings = (tail[-length:] for length in range(1, _CHARACTER_TOKENS + 1))
        self._settled = next((ending for ending in endings if _UNFINISHED not in tokenizer.decode(ending)), [])

    def add(self, token: int) -> str:
        if not self._tokenizer.shows(token, self._skip_special_tokens, self._markers):
            return ""
        self._waiting.append(token)
        text = self._text_of(self._waiting)
        if not text.endswith(_UNFINISHED):
            self._settled, self._waiting = self._waiting, []
            return text
        if len(self._waiting) >= _LONG_WAIT:
            # A run of invalid bytes would cost time by its square, so settle its older part at a clean cut.
            older, newer = self._waiting[:-_CHARACTER_TOKENS], self._waiting[-_CHARACTER_TOKENS:]
            older_text = self._text_of(older)
            if older_text + self._tokenizer.decode(newer) == text:
                self._settled, self._waiting = older, newer
                return older_text
        return ""

    def finish(self) -> str:
        """The text of the tokens that were waiting for the rest of a character."""
        return self._text_of(self._waiting)

    def _text_of(self, tokens: list[int]) -> str:
        before = self._tokenizer.decode(self._settled)
        text = self._tokenizer.decode(self._settled + tokens)
        # With byte fallback, one invalid byte spoils the whole run of byte tokens, settled ones included.
        return text[len(before) :] if text.startswith(before) else self._tokenizer.decode(tokens)
