"""Middleware in front of the routes: CORS, the path prefix and the API key."""

import hashlib
import hmac
import uuid

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graft.server.args import ServerArgs
from graft.server.metrics import Metrics
from graft.server.transport.dialect import dialect_of
from graft.server.transport.replies import JsonResponse

# A browser sends no key for a page or its files. The page asks for the one that its calls need.
_OPEN_PATHS = ("/health", "/metrics", "/", "/docs", "/static/{name}")


def guarded(app: Starlette, args: ServerArgs, metrics: Metrics) -> ASGIApp:
    # A browser's preflight carries no API key, so CORS is handled before access control.
    return CORSMiddleware(
        _AccessControl(app, args, metrics),
        allow_origins=args.allowed_origins,
        allow_methods=args.allowed_methods,
        allow_headers=args.allowed_headers,
        allow_credentials=args.allow_credentials,
    )


class _AccessControl:
    def __init__(self, app: Starlette, args: ServerArgs, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._dialects = app.state.dialects
        routes = [route for route in app.routes if isinstance(route, Route)]
        self._paths = {route.path for route in routes if not route.param_convertors}
        self._patterns = [route for route in routes if route.param_convertors]
        self._root = f"/{args.root_path}".replace("//", "/").rstrip("/")
        self._sends_ids = args.enable_request_id_headers
        # Compare fixed-length digests, so that timing does not reveal even a key's length.
        self._key_digests = [_digest(key.encode(errors="surrogateescape")) for key in args.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy may or may not have removed the prefix.
        path = scope["path"]
        if not self._route_of(path) and f"{path}/".startswith(f"{self._root}/"):
            path = path.removeprefix(self._root) or "/"
        route = self._route_of(path)
        scope.update(root_path=self._root, path=self._root + path)
        headers = Headers(scope=scope)
        dialect = dialect_of(path, self._dialects)
        added = []
        if self._sends_ids:
            scope["request_id"] = headers.get("x-request-id") or uuid.uuid4().hex
            added = [(name, scope["request_id"].encode("latin-1")) for name in dialect.id_headers]

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.record_reply(route or "none", scope["method"], message["status"])
                message["headers"] = [*message["headers"], *added]
            await send(message)

        app: ASGIApp = self._app
        if self._key_digests and route not in _OPEN_PATHS and not self._has_key(headers):
            app = JsonResponse(dialect.unauthorized_body(), 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_counted)

    def _route_of(self, path: str) -> str | None:
        """The route that serves `path`, with `{name}` in place of each parameter."""
        if path in self._paths:
            return path
        return next((one.path_format for one in self._patterns if one.path_regex.match(path)), None)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        given = [_digest(one.strip(" ").encode("latin-1")) for one in keys]
        matches = [hmac.compare_digest(one, own) for one in given for own in self._key_digests]
        return any(matches)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
