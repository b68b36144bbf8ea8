"""The request fields that ask for structured output."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.structured.params import StructuredOutputsParams

# The fields of older vLLM versions, and what they are now called within structured_outputs.
_OLDER_NAMES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    schema_: str | Json | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[Any] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Json | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool | None = None  # no effect: there is one backend


class JsonSchema(BaseModel):
    """`name`, `description` and `strict` have no effect: every schema is enforced."""

    schema_: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="allow")  # a structural tag's own fields

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None

    def fields(self) -> Json:
        """The equivalent fields of structured_outputs."""
        match self.type:
            case "json_object":
                return {"json_object": True}
            case "json_schema" if self.json_schema:
                return {"json": self.json_schema.schema_}
            case "json_schema":
                raise InvalidRequestError(
                    "response_format of type json_schema needs the field json_schema.",
                    "response_format",
                )
            case "structural_tag":
                return {"structural_tag": self.model_extra or {}}
        return {}


class ConstraintFields(BaseModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    guided_grammar: str | None = None
    structural_tag: str | Json | None = None
    guided_whitespace_pattern: str | None = None

    def constraint(self) -> StructuredOutputsParams | None:
        """Merges all constraint fields, so one can set the schema and another its whitespace."""
        given = {
            name: {key: value}
            for name, key in _OLDER_NAMES.items()
            if (value := getattr(self, name)) is not None
        }
        if self.response_format and (fields := self.response_format.fields()):
            given["response_format"] = fields
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs.model_dump(
                by_alias=True, exclude_none=True, exclude={"disable_fallback"}
            )
        if not given:
            return None
        merged: Json = {}
        for name, fields in given.items():
            if any(merged.setdefault(key, value) != value for key, value in fields.items()):
                raise InvalidRequestError(
                    f"{' and '.join(given)} ask for different things. Send only one.", name
                )
        merged.setdefault("whitespace_pattern", self.guided_whitespace_pattern)
        return StructuredOutputsParams(**merged, param=next(iter(given)))
