"""A request as the bytes of its slot."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipec.runtime.admission import stop_tokens
from recipec.runtime.messages import Sampling, Started
from recipec.schema import records
from recipec.schema.records import Request, Setting

_GREEDY_BELOW = 1e-5  # a temperature; dividing by less could overflow


@dataclass(eq=False)
class Job:
    """A request, from its submission to its end."""

    id: int
    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int  # clipped to the context
    key: tuple[int, int]
    slot: int = -1
    generation: int = 0
    pages: tuple[int, ...] = ()
    prefilled: int = 0  # prompt tokens in programs that have been launched
    promised: int = 0  # tokens that it has once everything in flight has run, unless it stops sooner


def philox_key(*entropy: object) -> tuple[int, int]:
    low, high = np.frombuffer(hashlib.sha256(" ".join(map(str, entropy)).encode()).digest()[:8], "<i4").tolist()
    return low, high


def slot_contents(job: Job, started: Started) -> dict[str, NDArray[Any]]:
    """What the host writes at admission, by buffer name. Each array fills the start of its buffer."""
    sampling = job.sampling
    temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0

    request = np.zeros(Request.SIZE, np.int32)
    request[Request.GENERATION] = job.generation
    request[Request.PROMPT] = len(job.prompt)
    request[Request.MAX_TOKENS] = job.max_tokens
    request[Request.MIN_TOKENS] = min(sampling.min_tokens, job.max_tokens)
    request[Request.KEY_LOW], request[Request.KEY_HIGH] = job.key
    request[Request.COUPLED] = sampling.seed is not None or temperature == 0
    request[Request.TOP_K] = sampling.top_k if 0 < sampling.top_k < started.vocabulary else 0
    request[Request.BIASED] = bool(sampling.logit_bias)
    stops = stop_tokens(sampling, started)
    request[Request.STOP_TOKENS :] = stops + [-1] * (records.MAX_STOP_TOKENS - len(stops))

    settings = np.zeros(Setting.SIZE, np.float32)
    settings[Setting.TEMPERATURE] = temperature
    settings[Setting.TOP_P] = sampling.top_p
    settings[Setting.MIN_P] = sampling.min_p
    settings[Setting.REPETITION_PENALTY] = sampling.repetition_penalty
    settings[Setting.PRESENCE_PENALTY] = sampling.presence_penalty
    settings[Setting.FREQUENCY_PENALTY] = sampling.frequency_penalty

    contents: dict[str, NDArray[Any]] = {
        records.REQUEST: request,
        records.SETTINGS: settings,
        records.TEXT: np.array(job.prompt, np.int32),
        records.PAGE_TABLE: np.array(job.pages, np.int32),
    }
    if sampling.logit_bias:
        contents[records.LOGIT_BIAS] = np.zeros(started.vocabulary, np.float32)
        contents[records.LOGIT_BIAS][list(sampling.logit_bias)] = list(sampling.logit_bias.values())
    return contents
