"""Traces generations if --otlp-traces-endpoint is set. Otherwise OpenTelemetry is not imported."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from graft.args.engine import EngineArgs
from graft.errors import OptionError
from graft.runtime.generation import Generation

if TYPE_CHECKING:
    from graft.runtime.tracer import Tracer


def check_tracing(args: EngineArgs) -> None:
    """Raises if tracing is asked for and cannot work."""
    if args.otlp_traces_endpoint:
        _tracer(args.otlp_traces_endpoint)


def trace(
    generation: Generation,
    request_id: str,
    adapter: str | None,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Makes a span when the generation ends. Call it after setting any other observer.

    The span's parent is the one that `headers` name in W3C's form, or else the current one.
    """
    args = generation.model.args
    if args.otlp_traces_endpoint:
        names = args.served_model_name or os.fspath(args.model)
        attributes = {
            "gen_ai.request.id": request_id,
            "gen_ai.response.model": adapter or (names if isinstance(names, str) else names[0]),
            "graft.adapter": adapter or None,
        }
        _tracer(args.otlp_traces_endpoint).follow(generation, attributes, headers or {})


@functools.cache
def _tracer(endpoint: str) -> "Tracer":
    try:
        from graft.runtime.tracer import Tracer
    except ImportError as error:
        raise OptionError(
            f"--otlp-traces-endpoint needs OpenTelemetry, but {error.name} cannot be imported. Run "
            "`pip install opentelemetry-sdk opentelemetry-exporter-otlp`, which are graft's extra "
            "`otel`, or leave the flag out."
        ) from error
    return Tracer(endpoint)
