"""Exports an OpenTelemetry span for each generation or pooling, under vLLM's names.

Needs the extra `otel`.
"""

import os
import time
from collections.abc import Mapping

from opentelemetry.context import Context, get_current
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from graft._core import __version__
from graft.errors import OptionError, brief
from graft.runtime.generation import Choice, Generation
from graft.runtime.pooling import Pooling

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")

_Attributes = Mapping[str, str | int | float | list[str] | None]


class Tracer:
    """Spans leave in batches from a thread of their own, and the last ones as the process exits."""

    def __init__(self, endpoint: str) -> None:
        # The variables that describe the service override its default name.
        resource = Resource.create({SERVICE_NAME: "graft"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource)
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = provider.get_tracer("graft", __version__)

    def follow(
        self, work: Generation | Pooling, names: _Attributes, headers: Mapping[str, str]
    ) -> None:
        parent = TraceContextTextMapPropagator().extract(headers, get_current())
        if isinstance(work, Pooling):
            work.observers.append(
                lambda one: self._export(one, {**names, **_of_pooling(one)}, parent)
            )
            return
        earlier = work.observer

        def observe(choice: Choice, num_tokens: int, gap_seconds: float | None) -> None:
            if earlier:
                earlier(choice, num_tokens, gap_seconds)
            if work.finished:
                self._export(work, {**names, **_sizes(work), **_latencies(work)}, parent)

        work.observer = observe

    def _export(self, work: Generation | Pooling, attributes: _Attributes, parent: Context) -> None:
        span = self._tracer.start_span(
            "llm_request",
            parent,
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=int(work.arrival_time * 1e9),
        )
        if work.error is not None:
            span.set_status(StatusCode.ERROR, work.error)
        span.end()


def _exporter(endpoint: str) -> SpanExporter:
    variable = next(filter(os.environ.get, _PROTOCOL_VARIABLES), None)
    protocol = os.environ[variable] if variable else "grpc"
    if protocol == "grpc":
        return grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
    if protocol == "http/protobuf":
        return http.OTLPSpanExporter(endpoint)
    raise OptionError(f"{variable} must be grpc or http/protobuf, not {brief(protocol)}.")


def _of_pooling(pooling: Pooling) -> _Attributes:
    waits = [output.queued_seconds for output in pooling.outputs if output]
    return {
        "gen_ai.response.finish_reasons": [pooling.finish_reason or ""],
        "gen_ai.usage.prompt_tokens": pooling.num_prompt_tokens,
        "gen_ai.usage.completion_tokens": 0,
        "gen_ai.latency.e2e": time.time() - pooling.arrival_time,
        "gen_ai.latency.time_in_queue": min(waits, default=None),
        "graft.task": pooling.task,
        "graft.num_inputs": len(pooling.prompts),
    }


def _sizes(generation: Generation) -> _Attributes:
    params, choices = generation.params, generation.choices
    return {
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.n": params.n,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.response.finish_reasons": [choice.finish_reason or "" for choice in choices],
        "gen_ai.usage.prompt_tokens": len(generation.prompt.token_ids),
        "gen_ai.usage.completion_tokens": sum(choice.num_tokens for choice in choices),
    }


def _latencies(generation: Generation) -> _Attributes:
    times = generation.metrics()
    seconds = {"e2e": time.time() - times.arrival_time}
    if times.first_token_ts:
        seconds |= {
            "time_to_first_token": times.first_token_latency,
            "time_in_queue": times.scheduled_ts - times.queued_ts,
            "time_in_model_prefill": times.first_token_ts - times.scheduled_ts,
            "time_in_model_decode": times.last_token_ts - times.first_token_ts,
            "time_in_model_inference": times.last_token_ts - times.scheduled_ts,
        }
    return {f"gen_ai.latency.{name}": value for name, value in seconds.items()}
