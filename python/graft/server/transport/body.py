"""Reads a request's body and checks its JSON against a schema."""

import codecs
from collections.abc import Callable
from typing import TypeVar, get_origin

import pydantic
import pydantic_core
from starlette.requests import ClientDisconnect, Request

from graft.base.files import Json
from graft.errors import brief
from graft.server.errors import ApiError, malformed

MAX_BODY_BYTES = 64 * 2**20  # images come as base64
# Parsing holds the GIL for a time that depends on the number of JSON values, not on their length.
# These limits bound that number.
_MAX_COMMAS = 2**22
_MAX_BRACKETS = 2**19


class RequestBody(pydantic.BaseModel):
    """The base of every route's schema."""

    def num_sequences(self) -> int:
        """The total number of choices requested. Called before the values are range-checked."""
        return 1

    @classmethod
    def explain(cls, error: pydantic_core.ErrorDetails) -> ApiError:
        """The refusal of a body that does not fit the schema."""
        param = str(error["loc"][0])
        return malformed(f"{param}: {describe(error)}", param)


def describe(error: pydantic_core.ErrorDetails) -> str:
    got = "" if error["type"] == "missing" else f", not {brief(error['input'])}"
    return f"{error['msg']}{got}."


_Schema = TypeVar("_Schema", bound=RequestBody)


async def read_body(request: Request, on_bytes: Callable[[int], None]) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise malformed(f"Content-Type must be application/json, not {brief(media_type)}.")
    _check_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            _check_size(size := size + len(chunk))
            on_bytes(len(chunk))
            chunks.append(chunk)
    except ClientDisconnect as error:
        raise malformed("The connection closed before the body was complete.") from error
    return b"".join(chunks)


def parse_body(body: bytes, schema: type[_Schema]) -> _Schema:
    """Unlike the standard library's, this parser refuses NaN, lone surrogates and deep nesting."""
    if body.count(b",") > _MAX_COMMAS or body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise _too_large(f"holds over {_MAX_COMMAS} commas or {_MAX_BRACKETS} opening brackets")
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise malformed(f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(fields, dict):
        raise malformed(f"The body must be a JSON object, not {brief(fields)}.")
    return check_fields(fields, schema)


def parse_query(request: Request, schema: type[_Schema]) -> _Schema:
    """A field that is a list takes every parameter of its name, and any other takes the last."""
    given = request.query_params
    fields = {
        name: given.getlist(name) if get_origin(field.annotation) is list else given[name]
        for name, field in schema.model_fields.items()
        if name in given
    }
    return check_fields(fields, schema)


def check_fields(fields: Json, schema: type[_Schema]) -> _Schema:
    try:
        # Clients send null for what they leave unset.
        return schema.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        raise schema.explain(error.errors(include_url=False)[0]) from error


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large(f"is over {MAX_BODY_BYTES >> 20} MiB")


def _too_large(cause: str) -> ApiError:
    return ApiError(413, "Request Entity Too Large", f"The body {cause}. Split the request.")
