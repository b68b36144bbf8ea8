"""Serves the pages' files, and the figures that the page at / polls."""

import html
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from string import Template
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from graft._core import __version__
from graft.base.files import Json
from graft.server.context import Context
from graft.server.metrics import Metrics
from graft.server.transport.replies import JsonResponse

STATUS_PATH = "/page/status"

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Only this server is reachable, and the browser refuses to parse any string as HTML or script.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_routes(context: Context, metrics: Metrics) -> list[Route]:
    """These are no part of the API. The files hold nothing about the model, and need no key."""
    static = {one.name: one for one in _FOLDER.glob("static/*") if one.suffix in _MEDIA_TYPES}

    def page(name: str) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            # Without --root-path, relative links still work behind a proxy that adds a prefix.
            root = html.escape(quote(request.scope.get("root_path", ""))) or "."
            text = Template((_FOLDER / name).read_text("utf-8")).substitute(root=root)
            return Response(text, headers=_HEADERS, media_type="text/html")

        return serve

    async def file(request: Request) -> Response:
        path = static.get(request.path_params["name"])
        if path is None:
            raise HTTPException(404)
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    async def status(_: Request) -> Response:
        return JsonResponse(_status(context, metrics), headers={"Cache-Control": "no-store"})

    return [
        Route("/", page("index.html")),
        Route("/docs", page("docs.html")),
        Route("/static/{name}", file),
        Route(STATUS_PATH, status),
    ]


def _status(context: Context, metrics: Metrics) -> Json:
    """A few of the figures of /metrics, whose text is too long to poll with many adapters."""
    model = context.model
    info, stats = model.engine.info, model.engine.stats()
    return {
        "version": __version__,
        "model_type": info.model_type,
        "device": info.gpu_name or info.device,
        "kernels": info.instruction_set,
        "weight_bytes": info.weight_bytes,
        "max_model_len": model.max_model_len,
        "max_logprobs": model.max_logprobs,
        "gives_logits": model.args.logprobs_mode.endswith("logits"),
        "has_chat_template": model.chat_template.default_source is not None,
        "generates": model.base_generates,
        "purpose": model.purpose,
        "seconds": time.monotonic(),
        "num_output_tokens": metrics.num_output_tokens,
        "num_pooled_tokens": metrics.num_pooled_tokens,
        "num_running": stats.num_running,
        "num_waiting": stats.num_waiting,
        "cache_usage": stats.num_used_blocks / max(1, info.num_blocks),
    }
