"""Traces requests if --otlp-traces-endpoint is set. Otherwise OpenTelemetry is not imported."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from graft.args.engine import EngineArgs
from graft.runtime.generation import Generation
from graft.runtime.pooling import Pooling

if TYPE_CHECKING:
    from graft.runtime.tracer import Tracer

logger = logging.getLogger(__name__)


def start_tracing(args: EngineArgs) -> None:
    """Reports a missing extra or a bad setting at start, and not at the first request."""
    if args.otlp_traces_endpoint:
        _tracer(args.otlp_traces_endpoint)


def trace(
    work: Generation | Pooling,
    request_id: str,
    adapter: str | None,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Makes a span when the work ends. Call it after setting any other observer.

    The span's parent is the one that `headers` name in W3C's form, or else the current one.
    """
    args = work.model.args
    if args.otlp_traces_endpoint and (tracer := _tracer(args.otlp_traces_endpoint)):
        names = args.served_model_name or os.fspath(args.model)
        attributes = {
            "gen_ai.request.id": request_id,
            "gen_ai.response.model": adapter or (names if isinstance(names, str) else names[0]),
            "graft.adapter": adapter or None,
        }
        tracer.follow(work, attributes, headers or {})


@functools.cache
def _tracer(endpoint: str) -> "Tracer | None":
    try:
        from graft.runtime.tracer import Tracer
    except ImportError as error:
        logger.warning(
            "--otlp-traces-endpoint is not acted on, as %s cannot be imported. Run `pip install "
            "opentelemetry-sdk opentelemetry-exporter-otlp`, which are graft's extra `otel`.",
            error.name,
        )
        return None
    return Tracer(endpoint)
