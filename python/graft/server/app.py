"""The Starlette application with every route. Access control is added around it separately."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from graft.errors import GraftError
from graft.server.anthropic.routes import add_anthropic_routes
from graft.server.context import Context
from graft.server.errors import ApiError, as_api_error
from graft.server.metrics import Metrics
from graft.server.openai.routes import add_api_routes
from graft.server.operations.dev_routes import add_dev_routes
from graft.server.operations.lora_routes import add_lora_routes
from graft.server.operations.openapi import add_openapi_route
from graft.server.operations.status_routes import add_status_routes
from graft.server.page.routes import page_routes
from graft.server.pooling.routes import add_pooling_routes
from graft.server.responses.routes import add_responses_routes
from graft.server.transport.dialect import dialect_of
from graft.server.transport.missing_routes import explain_missing
from graft.server.transport.replies import JsonResponse
from graft.server.transport.request_tracker import RequestTracker
from graft.server.transport.routes import Routes


def create_app(context: Context, metrics: Metrics | None = None) -> Starlette:
    tracker = RequestTracker(context.args, metrics or Metrics(context))
    routes = Routes(tracker)
    add_api_routes(routes, context)
    add_responses_routes(routes, context)
    add_anthropic_routes(routes, context)
    add_pooling_routes(routes, context)
    add_status_routes(routes, context, tracker)
    if context.args.dev_mode:
        add_dev_routes(routes, context)
    if context.args.allow_runtime_lora_updating:
        add_lora_routes(routes, context)
    pages = []
    if not context.args.disable_fastapi_docs:
        add_openapi_route(routes)
        pages = page_routes(context, tracker.metrics)

    async def no_route(request: Request, _: Exception) -> Response:
        message = explain_missing(request.scope["path"], [one.path for one in routes.operations])
        return await _error_response(request, HTTPException(404, message))

    handlers = dict.fromkeys((ApiError, GraftError, HTTPException, Exception), _error_response)
    app = Starlette(routes=routes.for_starlette() + pages, exception_handlers=handlers)
    app.add_exception_handler(404, no_route)
    app.state.dialects = routes.dialects
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if failure.status == 503:
        headers["Retry-After"] = "1"
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    body = dialect_of(path, request.app.state.dialects).error_body(failure)
    return JsonResponse(body, failure.status, headers)
