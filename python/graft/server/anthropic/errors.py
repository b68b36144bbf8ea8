"""Failures in Anthropic's shape."""

from typing import Literal

import pydantic

from graft.base.files import Json
from graft.server.errors import ApiError
from graft.server.transport.dialect import Dialect

_TYPES = {401: "authentication_error", 404: "not_found_error", 503: "overloaded_error"}


class AnthropicErrorDetails(pydantic.BaseModel):
    type: str
    message: str


class AnthropicError(pydantic.BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetails


class AnthropicDialect(Dialect):
    prefix = "/v1/messages"
    error_schema = AnthropicError
    id_headers = (*Dialect.id_headers, b"request-id")

    def error_body(self, error: ApiError) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "api_error"
        # Agents match on these words, and then shorten the conversation.
        lead = "prompt is too long: " if error.param == "input_tokens" else ""
        cause: Json = {"type": _TYPES.get(error.status, kind), "message": f"{lead}{error}"}
        if error.param == "thread":
            # The client's tool runner asks for a thread by default. This code makes it go on
            # without one, and send the whole conversation each time.
            cause["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": cause}

    def unauthorized_body(self) -> Json:
        message = "The API key is missing or wrong. Send it in the header x-api-key."
        return self.error_body(ApiError(401, "Unauthorized", message))
