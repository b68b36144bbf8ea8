"""GET /metrics: vLLM's series under its names, and graft's own for each adapter."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client import Counter, Histogram
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from graft import _core
from graft.runtime.generation import Choice
from graft.runtime.pooling import Pooling
from graft.server.context import Context

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Beyond this many adapters, the series of the least recently used one are dropped.
MAX_ADAPTERS = 512
_MAX_NAME_CHARACTERS = 256

_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
# vLLM's bucket bounds, so that quantiles can be aggregated across graft and vLLM replicas.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5)
_FIRST_TOKEN_BOUNDS = (*_FIRST_TOKEN, 10, 20, 40, 80, 160, 640, 2560)
_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_TOKEN_BOUNDS = (*_TOKEN, 20, 40, 80)
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
_REQUEST_BOUNDS = (*_REQUEST, 1920, 7680)
# Fewer buckets, since each one adds a series per adapter.
_ADAPTER_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 240)


class Metrics:
    """The server's Prometheus metrics. Each choice, or pooled input, counts as one request.

    The record methods run on the event loop. text() may run on another thread.
    """

    def __init__(self, context: Context) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.num_output_tokens = self.num_pooled_tokens = 0
        self.registry = registry = prometheus.CollectorRegistry()
        labels = {"engine": "0", "model_name": context.args.served_model_names[0]}
        lengths = [m * 10**e for e in range(10) for m in (1, 2, 5)]
        lengths = [length for length in lengths if length <= context.model.max_model_len]

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str, bounds: Sequence[float]) -> Histogram:
            family = Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=bounds)
            return family.labels(**labels)

        def phase(name: str, text: str) -> Histogram:
            return histogram(f"request_{name}_time_seconds", text, _REQUEST_BOUNDS)

        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self._cached_tokens = counter(
            "prompt_tokens_cached", "Prompt tokens found in the prefix cache."
        )
        self._output_tokens = counter("generation_tokens", "Tokens generated.")
        ended = Counter(
            "vllm:request_success",
            "Requests that have ended.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._ended = {one: ended.labels(*labels.values(), one) for one in _FINISH_REASONS}
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_BOUNDS
        )
        self._gap = histogram("inter_token_latency_seconds", "Between two tokens.", _TOKEN_BOUNDS)
        self._mean_gap = histogram(
            "request_time_per_output_token_seconds",
            "A request's mean time per token.",
            _TOKEN_BOUNDS,
        )
        self._latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_BOUNDS
        )
        self._queue = phase("queue", "Waiting for the first step.")
        self._prefill = phase("prefill", "From the first step to the first token.")
        self._decode = phase("decode", "From the first token to the last.")
        self._inference = phase("inference", "From the first step to the last token.")
        self._prompt_length = histogram("request_prompt_tokens", "A prompt's length.", lengths)
        self._output_length = histogram("request_generation_tokens", "An output's length.", lengths)
        self._longest = histogram(
            "request_max_num_generation_tokens", "The longest of a prompt's outputs.", lengths
        )
        self._n = histogram("request_params_n", "The field n.", (1, 2, 5, 10, 20))
        self._max_tokens = histogram("request_params_max_tokens", "The field max_tokens.", lengths)
        self._replies = Counter(
            "http_requests", "HTTP replies.", ["handler", "method", "status"], registry=registry
        )
        self._adapters = _AdapterMetrics(registry, labels["model_name"])
        self._engine = _EngineCollector(context, labels)
        registry.register(self._engine)
        prometheus.ProcessCollector(registry=registry)

    def text(self) -> bytes:
        return prometheus.generate_latest(self.registry)

    def show_adapters(self, running: set[str], waiting: set[str]) -> None:
        self._engine.adapter_labels = {
            f"{state}_lora_adapters": ",".join(sorted(one[:_MAX_NAME_CHARACTERS] for one in names))
            for state, names in {"running": running, "waiting": waiting}.items()
        }

    def record_reply(self, handler: str, method: str, status: int) -> None:
        self._replies.labels(handler, method, f"{status // 100}xx").inc()

    def record_start(self, adapter: str, choice: Choice, age_seconds: float) -> None:
        own, generation = self._adapters.of(adapter), choice.generation
        self._first_token.observe(age_seconds)
        own.first_token.observe(age_seconds)
        if choice.index == 0:  # as in `usage`, a prompt counts once
            self._prompt_tokens.inc(len(generation.prompt.token_ids))
            own.prompt_tokens.inc(len(generation.prompt.token_ids))
            self._cached_tokens.inc(generation.num_cached_tokens)

    def record_tokens(self, adapter: str, count: int, gap_seconds: float | None) -> None:
        self.num_output_tokens += count
        self._output_tokens.inc(count)
        self._adapters.of(adapter).output_tokens.inc(count)
        if gap_seconds is not None:
            for _ in range(count):
                self._gap.observe(gap_seconds / count)

    def record_end(self, adapter: str, choice: Choice, age_seconds: float) -> None:
        assert choice.finish_reason
        self._ended[choice.finish_reason].inc()
        self._adapters.count_end(adapter, choice.finish_reason)
        if choice.finish_reason in ("abort", "error"):
            return  # its times and lengths say nothing about the server
        generation, times = choice.generation, choice.stats
        self._latency.observe(age_seconds)
        self._adapters.of(adapter).latency.observe(age_seconds)
        self._queue.observe(times.scheduled_ts - times.queued_ts)
        self._prefill.observe(times.first_token_ts - times.scheduled_ts)
        self._decode.observe(decode := times.last_token_ts - times.first_token_ts)
        self._inference.observe(times.last_token_ts - times.scheduled_ts)
        if choice.num_tokens > 1:
            self._mean_gap.observe(decode / (choice.num_tokens - 1))
        self._prompt_length.observe(len(generation.prompt.token_ids))
        self._output_length.observe(choice.num_tokens)
        if generation.params.max_tokens:
            self._max_tokens.observe(generation.params.max_tokens)
        if generation.finished:
            self._n.observe(generation.params.n)
            self._longest.observe(max(one.num_tokens for one in generation.choices))

    def record_pooling(self, adapter: str, pooling: Pooling, arrival_ts: float) -> None:
        own = self._adapters.of(adapter)
        num_tokens = num_cached = num_done = num_failed = 0
        for prompt, output, end in zip(
            pooling.prompts, pooling.outputs, pooling.end_ts, strict=True
        ):
            if output is None or not output.num_values_per_row:
                num_failed += bool(output and output.error)
                continue
            length, queued = len(prompt.token_ids), output.queued_seconds
            num_done, num_tokens = num_done + 1, num_tokens + length
            num_cached += output.num_cached_tokens
            self._latency.observe(end - arrival_ts)
            own.latency.observe(end - arrival_ts)
            self._queue.observe(queued)
            self._inference.observe(max(0.0, end - pooling.queued_ts - queued))
            self._prompt_length.observe(length)
        self.num_pooled_tokens += num_tokens
        self._prompt_tokens.inc(num_tokens)
        own.prompt_tokens.inc(num_tokens)
        self._cached_tokens.inc(num_cached)
        num_aborted = len(pooling.prompts) - num_done - num_failed
        for reason, count in {"stop": num_done, "error": num_failed, "abort": num_aborted}.items():
            if count:
                self._ended[reason].inc(count)
                self._adapters.count_end(adapter, reason, count)


@dataclass(frozen=True)
class _AdapterSeries:
    prompt_tokens: Counter
    output_tokens: Counter
    first_token: Histogram
    latency: Histogram


class _AdapterMetrics:
    """The base model is the adapter with the empty name."""

    def __init__(self, registry: prometheus.CollectorRegistry, model_name: str) -> None:
        labels = ["model_name", "adapter"]

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"graft:adapter_{name}", text, [*labels, *more], registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            name = f"graft:adapter_{name}"
            return Histogram(name, text, labels, registry=registry, buckets=_ADAPTER_BOUNDS)

        self._model_name = model_name
        self._ended = counter("requests", "Requests that have ended.", "finished_reason")
        self._families = _AdapterSeries(
            counter("prompt_tokens", "Tokens in prompts."),
            counter("generation_tokens", "Tokens generated."),
            histogram("time_to_first_token_seconds", "From arrival to the first token."),
            histogram("e2e_request_latency_seconds", "From arrival to the last token."),
        )
        self._recent: dict[str, _AdapterSeries] = {}  # least recently used first

    def of(self, adapter: str) -> _AdapterSeries:
        series = self._recent.pop(adapter, None) or self._add(adapter)
        self._recent[adapter] = series
        return series

    def count_end(self, adapter: str, reason: str, count: int = 1) -> None:
        self.of(adapter)
        self._ended.labels(self._model_name, adapter, reason).inc(count)

    def _add(self, adapter: str) -> _AdapterSeries:
        families = vars(self._families).values()
        if len(self._recent) >= MAX_ADAPTERS:
            oldest = next(iter(self._recent))
            del self._recent[oldest]
            for family in (*families, self._ended):
                family.remove_by_labels({"adapter": oldest})
        return _AdapterSeries(*(family.labels(self._model_name, adapter) for family in families))


class _EngineCollector(Collector):
    """Collects the metrics that are read from the engine at each scrape."""

    def __init__(self, context: Context, labels: dict[str, str]) -> None:
        self.adapter_labels: dict[str, str] = {}
        self._model = context.model
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        model, labels = self._model, self._labels
        stats, info = model.engine.stats(), model.engine.info
        options = model.args.engine_options(model.folder)
        yield _gauge("num_requests_running", "Sequences in steps.", labels, stats.num_running)
        yield _gauge("num_requests_waiting", "Sequences queued.", labels, stats.num_waiting)
        yield _counter("num_preemptions", "Sequences preempted.", labels, stats.num_preemptions)
        usage = stats.num_used_blocks / max(1, info.num_blocks)
        # Routers still read vLLM's older gpu_* names, so export both.
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield _gauge(name, "Share of the KV cache in use, from 0 to 1.", labels, usage)
        for name in ("prefix_cache", "gpu_prefix_cache"):
            yield _counter(f"{name}_queries", "Tokens looked up.", labels, stats.num_prefix_queries)
            yield _counter(f"{name}_hits", "Tokens found.", labels, stats.num_prefix_hits)

        yield _sleep_state(labels, is_awake=not model.activity.is_paused)
        if stats.num_accepted_tokens_per_position:
            yield from _speculation_metrics(stats, labels)
        if stats.replica_failures:
            yield from _replica_metrics(stats, labels)

        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels=list(labels)
        )
        buckets = [("+Inf", stats.num_steps)]
        steps.add_metric(list(labels.values()), buckets, stats.num_computed_tokens)
        yield steps

        settings = {
            "engine": "0",
            "block_size": str(info.block_size),
            "num_gpu_blocks": str(info.num_blocks),
            "kv_cache_size_tokens": str(info.num_blocks * info.block_size),
            "cache_dtype": options.kv_cache_dtype,
            "enable_prefix_caching": str(options.enable_prefix_caching),
            "kv_cache_memory_bytes": str(info.kv_cache_bytes),
        }
        yield _gauge("cache_config_info", "The KV cache's settings.", settings, 1)
        busy = self.adapter_labels | {"max_lora": str(options.max_loras or options.max_num_seqs)}
        yield _gauge("lora_requests_info", "Adapters with open requests.", busy, time.time())


def _sleep_state(labels: dict[str, str], *, is_awake: bool) -> Metric:
    family = GaugeMetricFamily(
        "vllm:engine_sleep_state",
        "awake is 0 while the engine is paused or asleep. Weights always stay in memory.",
        labels=[*labels, "sleep_state"],
    )
    for state, value in {"awake": is_awake, "weights_offloaded": 0, "discard_all": 0}.items():
        family.add_metric([*labels.values(), state], int(value))
    return family


def _replica_metrics(stats: _core.EngineStats, labels: dict[str, str]) -> Iterator[Metric]:
    up = GaugeMetricFamily(
        "graft:replica_up", "0 once the replica is lost.", labels=[*labels, "replica"]
    )
    for index, failure in enumerate(stats.replica_failures):
        up.add_metric([*labels.values(), str(index)], int(not failure))
    yield up
    retried = CounterMetricFamily(
        "graft:replica_retries", "Requests that moved from a lost replica.", labels=list(labels)
    )
    retried.add_metric(list(labels.values()), stats.num_retried_requests)
    yield retried


def _speculation_metrics(stats: _core.EngineStats, labels: dict[str, str]) -> Iterator[Metric]:
    accepted = stats.num_accepted_tokens_per_position
    yield _counter("spec_decode_num_drafts", "Drafts verified.", labels, stats.num_drafts)
    yield _counter("spec_decode_num_draft_tokens", "Draft tokens.", labels, stats.num_draft_tokens)
    yield _counter(
        "spec_decode_num_accepted_tokens", "Accepted draft tokens.", labels, sum(accepted)
    )
    by_position = CounterMetricFamily(
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Accepted draft tokens, by position in the draft.",
        labels=[*labels, "position"],
    )
    for position, count in enumerate(accepted):
        by_position.add_metric([*labels.values(), str(position)], count)
    yield by_position


def _gauge(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _counter(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = CounterMetricFamily(f"vllm:{name}", text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
