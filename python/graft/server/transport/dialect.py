"""What differs between APIs outside a successful reply: errors and the request id's header."""

from collections.abc import Iterable

import pydantic

from graft.base.files import Json
from graft.server.errors import ApiError


class ErrorDetails(pydantic.BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class Error(pydantic.BaseModel):
    error: ErrorDetails


class Dialect:
    """vLLM's form of OpenAI's. A subclass takes over the paths under its prefix."""

    prefix = ""
    error_schema: type[pydantic.BaseModel] = Error
    id_headers: tuple[bytes, ...] = (b"x-request-id",)

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def unauthorized_body(self) -> Json:
        return {"error": "Unauthorized"}


def dialect_of(path: str, others: Iterable[Dialect]) -> Dialect:
    return next((one for one in others if f"{path}/".startswith(f"{one.prefix}/")), Dialect())
