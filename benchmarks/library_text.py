"""Python's own library as a corpus: a tokenizer, tokens to train on, and prompts from files that are held out."""

import json
import random
import sysconfig
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_OF_TEXT, END_OF_TEXT_ID = "<|endoftext|>", 0
PROMPT_TOKENS = ANSWER_TOKENS = 256

_HELD_OUT_ONE_IN = 16
_PROMPTS = 48
# The last holds generated tables, each so like the others that a held-out one would be as good as seen.
_LEFT_OUT = {"site-packages", "dist-packages", "encodings"}


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    training: dict[str, list[int]]  # by file
    held_out: dict[str, list[int]]

    def save_tokenizer(self, checkpoint: Path) -> None:
        self.tokenizer.save(str(checkpoint / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
        (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))

    def save_workload(self, path: Path) -> None:
        """Whole lines from anywhere in a held-out file, to be continued."""
        chooser = random.Random(0)
        names = [name for name, tokens in self.held_out.items() if len(tokens) > PROMPT_TOKENS + ANSWER_TOKENS]
        chooser.shuffle(names)
        with path.open("w", encoding="utf-8") as file:
            for name in (names * _PROMPTS)[:_PROMPTS]:
                start = chooser.randrange(len(self.held_out[name]) - PROMPT_TOKENS - ANSWER_TOKENS)
                text = self.tokenizer.decode(self.held_out[name][start : start + PROMPT_TOKENS])
                prompt = text[text.find("\n") + 1 : text.rfind("\n")] or text  # a line's indent shares its token
                entry = {"id": f"{name}@{start}", "prompt": prompt, "max_tokens": ANSWER_TOKENS}
                print(json.dumps(entry), file=file)


def read_corpus(vocabulary: int, most_files: int | None) -> Corpus:
    """Neither the model nor its tokenizer sees a held-out file."""
    root = Path(sysconfig.get_path("stdlib"))
    files = (path.relative_to(root) for path in root.rglob("*.py"))
    names = sorted((path.as_posix() for path in files if not _LEFT_OUT & set(path.parts)), key=_hash)[:most_files]
    texts = {name: (root / name).read_text("utf-8", errors="replace") for name in names}
    held_out = {name for name in names if _hash(name) % _HELD_OUT_ONE_IN == 0}

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((texts[name] for name in names if name not in held_out), trainer)
    corpus = Corpus(tokenizer, {}, {})
    for name, encoding in zip(texts, tokenizer.encode_batch(list(texts.values())), strict=True):
        (corpus.held_out if name in held_out else corpus.training)[name] = encoding.ids
    return corpus


def joined(files: dict[str, list[int]], device: str) -> torch.Tensor:
    return torch.tensor([token for tokens in files.values() for token in (*tokens, END_OF_TEXT_ID)], device=device)


def _hash(name: str) -> int:
    return zlib.crc32(name.encode())
