"""Failures in the shape that vLLM's clients expect."""

from http import HTTPStatus

from starlette.exceptions import HTTPException

from graft.base.files import Json
from graft.errors import EnginePausedError, EngineStoppedError, InvalidRequestError


class ApiError(Exception):
    def __init__(self, status: int, kind: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.param = param

    def body(self) -> Json:
        fields = {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}
        return {"error": fields}


def malformed(message: str, param: str | None = None) -> ApiError:
    """The error for a body that is not JSON, or has fields of the wrong type."""
    return ApiError(400, "Bad Request", message, param)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(400, "BadRequestError", str(error), error.param)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, HTTPStatus(error.status_code).phrase, error.detail)
    if isinstance(error, EngineStoppedError | EnginePausedError):
        return ApiError(503, "ServiceUnavailableError", str(error))
    return ApiError(500, "InternalServerError", "The server failed. Its log has the cause.")
