"""The constants of Engram's hash. A checkpoint holds none of them: they follow from its config and its tokenizer."""

from dataclasses import replace

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from recipec.compiler.spec import ModelSpec
from recipec.schema.errors import CheckpointError

_SEED_STEP = 10007  # for each layer


def multipliers(layer: int, longest: int, classes: int) -> tuple[int, ...]:
    """Odd numbers whose products with any class of tokens fit an int64."""
    draws = np.random.default_rng(_SEED_STEP * layer).integers(0, (2**63 - 1) // classes // 2, longest, np.int64)
    return tuple(2 * draw + 1 for draw in draws.tolist())


def with_token_classes(spec: ModelSpec, tokenizer_file: bytes | None) -> ModelSpec:
    if tokenizer_file:
        return replace(spec, token_classes=token_classes(tokenizer_file.decode()))
    if not spec.random_weights:
        raise CheckpointError(
            f"{spec.origin}: Engram hashes tokens by their text, so the checkpoint needs its tokenizer.json"
        )
    return spec


def token_classes(tokenizer_source: str) -> tuple[int, ...]:
    """By token id. Tokens that differ only in case, accents or spacing share a class."""
    tokenizer = Tokenizer.from_str(tokenizer_source)
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]).normalize_str
    strip = normalizers.Strip().normalize_str

    def key(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        folded: str = fold(text)
        return folded if folded == " " else strip(folded) or text

    classes: dict[str, int] = {}
    return tuple(classes.setdefault(key(token), len(classes)) for token in range(tokenizer.get_vocab_size()))
