"""Prometheus metrics. Autoscalers and load tools read vLLM's names, so those are used where they exist."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest

from recipec.server.answer import Chunk

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series
        self._model = model_name
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, ["model_name", *labels], registry=registry, buckets=_SECONDS)

        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens read").labels(model_name)
        self._generated = counter("vllm:generation_tokens", "Tokens generated").labels(model_name)
        self._finished = counter("vllm:request_success", "Requests that have ended", "finished_reason")
        self._drafts = counter("vllm:spec_decode_num_drafts", "Rounds that offered drafts").labels(model_name)
        self._offered = counter("vllm:spec_decode_num_draft_tokens", "Drafts offered").labels(model_name)
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Drafts accepted").labels(model_name)
        self._accepted_at = counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts accepted", "position")
        self._offered_at = counter("recipec:draft_tokens_per_pos", "Drafts offered", "position")
        emitted = counter("recipec:emitted_tokens", "Tokens generated, by where they came from", "source")
        self._emitted = {source: emitted.labels(model_name, source) for source in ("prefill", "draft", "target")}
        self._first_token = histogram("vllm:time_to_first_token_seconds", "Wait for a first token").labels(model_name)
        self._gap = histogram("vllm:inter_token_latency_seconds", "Wait for a request's next round").labels(model_name)
        self._latency = histogram("vllm:e2e_request_latency_seconds", "Wait for a last token").labels(model_name)
        self._round = histogram("recipec:round_seconds", "Device time of a round, once per request in it", "width")

    def watch_requests(self, running: Callable[[], float], waiting: Callable[[], float]) -> None:
        for name, meaning, count in (
            ("vllm:num_requests_running", "Requests that are generating", running),
            ("vllm:num_requests_waiting", "Requests that have no token yet", waiting),
        ):
            Gauge(name, meaning, ["model_name"], registry=self._registry).labels(self._model).set_function(count)

    def record_prefill(self, chunk: Chunk, prompt_tokens: int, waited: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._generated.inc(len(chunk.token_ids))
        self._emitted["prefill"].inc(len(chunk.token_ids))
        self._first_token.observe(waited)

    def record_round(self, chunk: Chunk, device_seconds: float, waited: float) -> None:
        self._generated.inc(len(chunk.token_ids))
        self._emitted["draft"].inc(chunk.accepted)
        self._emitted["target"].inc(len(chunk.token_ids) - chunk.accepted)
        self._gap.observe(waited)
        self._round.labels(self._model, chunk.width).observe(device_seconds)
        self._drafts.inc(bool(chunk.drafts))
        self._offered.inc(len(chunk.drafts))
        self._accepted.inc(chunk.accepted)
        for position in range(len(chunk.drafts)):
            self._offered_at.labels(self._model, position).inc()
            self._accepted_at.labels(self._model, position).inc(position < chunk.accepted)

    def record_end(self, reason: str, waited: float) -> None:
        self._finished.labels(self._model, reason).inc()
        if reason in ("stop", "length"):
            self._latency.observe(waited)

    def render(self) -> bytes:
        return generate_latest(self._registry)
