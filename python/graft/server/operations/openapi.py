"""GET /openapi.json, made from the table of routes."""

import functools

import pydantic
from pydantic.json_schema import models_json_schema
from starlette.responses import Response
from starlette.routing import compile_path

from graft._core import __version__
from graft.base.files import Json
from graft.server.transport.dialect import dialect_of
from graft.server.transport.replies import JsonResponse
from graft.server.transport.routes import Routes

_REFERENCE = "#/components/schemas/{model}"


def add_openapi_route(routes: Routes) -> None:
    describe = functools.cache(lambda: _describe(routes))

    async def openapi() -> Response:
        return JsonResponse(describe())

    routes.get("/openapi.json", "This description", openapi)


def _describe(routes: Routes) -> Json:
    operations = routes.operations
    errors = {one.path: dialect_of(one.path, routes.dialects).error_schema for one in operations}
    models: list[type[pydantic.BaseModel]] = [
        *dict.fromkeys(errors.values()),
        *(one.schema for one in operations if one.schema),
    ]
    _, schemas = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    paths: dict[str, Json] = {}
    for operation in operations:
        error = _json_of(errors[operation.path])
        responses = {
            "200": {"description": "The reply"},
            "401": {"description": "The API key is missing or wrong"},
            "default": {"description": "A refusal or a failure", "content": error},
        }
        described: Json = {"summary": operation.summary, "responses": responses}
        if operation.schema:
            described["requestBody"] = {"required": True, "content": _json_of(operation.schema)}
        _, path, parameters = compile_path(operation.path)
        if parameters:
            described["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in parameters
            ]
        if operation.query:
            fields = operation.query.model_json_schema()["properties"].items()
            described.setdefault("parameters", []).extend(
                {"name": name, "in": "query", "schema": schema} for name, schema in fields
            )
        paths.setdefault(path, {})[operation.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "graft", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{}, {"key": []}, {"x-api-key": []}],
    }


def _json_of(model: type[pydantic.BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
