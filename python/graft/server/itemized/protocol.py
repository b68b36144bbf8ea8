"""The bases of the requests' types."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.server.errors import ApiError, malformed
from graft.server.openai.constraints import StructuredOutputs
from graft.server.openai.protocol import ChatRequest, ModelRequest, SamplingFields
from graft.server.transport.body import describe

FAIL_FAST = Field(fail_fast=True)
BY_TYPE = Field(discriminator="type")


def or_string(as_item: Callable[[str], Json]) -> GetPydanticSchema:
    """Lets a string stand for a list of one item. A union would blur the errors in a list."""

    def as_list(given: object) -> object:
        return [as_item(given)] if isinstance(given, str) else given

    return GetPydanticSchema(
        lambda listed, build: core_schema.no_info_before_validator_function(as_list, build(listed)),
        lambda schema, build: {"anyOf": [{"type": "string"}, build(schema)]},
    )


class Fields(BaseModel):
    """An object within a request. Null and unknown fields are ignored."""

    # The fields that would change the answer and are not built, with the values that would not.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:  # noqa: ANN401
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise PydanticCustomError("unsupported", "unsupported", {"name": name})
        return given


class ItemizedRequest(ModelRequest, SamplingFields, Fields):
    """vLLM's additions to these APIs, which mean what they mean in chat."""

    model_config = ConfigDict(extra="allow")
    # This API's names for the fields of chat that errors may name.
    own_names: ClassVar[dict[str, str]] = {}

    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    mm_processor_kwargs: Json = Field(default_factory=dict)
    # A reply has one choice and no logprobs.
    n: Literal[1] | None = None
    prompt_logprobs: None = None
    logprob_token_ids: None = None

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        place, context = [str(step) for step in error["loc"]], error.get("ctx", {})
        if error["type"] == "unsupported":
            place.append(context["name"])
            return malformed(f"{'.'.join(place)} is not supported. Leave it out.", place[0])
        if error["type"] == "union_tag_invalid":
            cause = _unsupported_type(place, context["tag"], context["expected_tags"])
        elif error["type"] == "literal_error" and place[-1] == "type":
            cause = _unsupported_type(place[:-1], error["input"], context["expected"])
        else:
            # The last step may be a key that the client chose.
            cause = f"{'.'.join(step[:100] for step in place)}: {describe(error)}"
        return malformed(cause, place[0])

    def as_chat(self, **restated: object) -> ChatRequest:
        """The chat request with the shared fields, and with those of `restated` that are set."""
        extra = self.model_extra or {}
        for name in extra.keys() & ChatRequest.model_fields.keys():
            if extra[name] != ChatRequest.model_fields[name].default:
                raise malformed(
                    f"{name} is not a field of this API. Leave it out, or use "
                    "/v1/chat/completions.",
                    name,
                )
        shared = {name: getattr(self, name) for name in ItemizedRequest.model_fields}
        given = {name: value for name, value in restated.items() if value is not None}
        chat = ChatRequest.model_validate(extra | shared | given)
        chat.check_supported()
        return chat

    def reworded(self, error: InvalidRequestError) -> InvalidRequestError:
        """An error about the chat request, in this API's terms."""
        name = self.own_names.get(error.param or "")
        if not name or not error.param:
            return error
        message = str(error)
        if message.startswith(f"{error.param} "):
            message = name + message.removeprefix(error.param)
        return InvalidRequestError(message, name)


def _unsupported_type(place: list[str], kind: object, expected: str) -> str:
    reason = " graft runs no hosted or built-in tools." if place[0] == "tools" else ""
    return (
        f"{'.'.join(place)} has the type {brief(kind)}, which is not supported.{reason} "
        f"Send only {expected}."
    )


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    """A tool in the form that chat templates take."""
    function = {"name": name, "description": description, "parameters": schema}
    function = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
