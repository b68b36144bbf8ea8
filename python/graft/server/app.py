"""The application: every route, with no check of who is asking."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from graft.errors import GraftError
from graft.server.api import add_api_routes
from graft.server.context import Context
from graft.server.errors import ApiError, as_api_error
from graft.server.lora_routes import add_lora_routes
from graft.server.metrics import Metrics
from graft.server.missing_routes import explain_missing
from graft.server.openapi import add_openapi_route
from graft.server.responses import JsonResponse
from graft.server.routes import Routes
from graft.server.status_routes import add_status_routes
from graft.server.traffic import Traffic


def create_app(context: Context, metrics: Metrics | None = None) -> Starlette:
    traffic = Traffic(context.args, metrics or Metrics(context))
    routes = Routes(traffic)
    add_api_routes(routes, context)
    add_status_routes(routes, context, traffic)
    if context.args.allow_runtime_lora_updating:
        add_lora_routes(routes, context)
    if not context.args.disable_fastapi_docs:
        add_openapi_route(routes)

    async def no_route(request: Request, _: Exception) -> Response:
        message = explain_missing(request.scope["path"], [one.path for one in routes.operations])
        return await _error_response(request, HTTPException(404, message))

    handlers = dict.fromkeys((ApiError, GraftError, HTTPException, Exception), _error_response)
    app = Starlette(routes=routes.for_starlette(), exception_handlers=handlers)
    app.add_exception_handler(404, no_route)
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if failure.status == 503:
        headers["Retry-After"] = "1"
    return JsonResponse(failure.body(), failure.status, headers)
