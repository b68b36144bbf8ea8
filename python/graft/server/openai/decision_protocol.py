"""The request of /v1/decisions, as OpenAI defines it."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, StrictStr
from pydantic_core import ErrorDetails

from graft.base.files import Json
from graft.server.errors import ApiError, malformed
from graft.server.openai.protocol import ModelRequest
from graft.server.transport.body import describe

MAX_QUESTIONS = 64  # each is a prompt that holds the whole input
MAX_CHOICES = 26  # one for each letter
MAX_LEVELS = 10  # one for each digit


class DecisionText(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


class DecisionRefusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class DecisionJson(BaseModel):
    type: Literal["input_json"]
    data: Json | Annotated[list[Json], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)


class DecisionImage(BaseModel):
    type: Literal["input_image"]
    image_url: str


_TextPart = Annotated[DecisionText | DecisionJson, Field(discriminator="type")]
_Part = Annotated[
    DecisionText | DecisionRefusal | DecisionJson | DecisionImage, Field(discriminator="type")
]
_Content = Annotated[list[_Part], Field(fail_fast=True)] | str


class DecisionMessage(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content

    def heading(self) -> str:
        return self.role


class DecisionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    content: str = Field(alias="arguments")

    def heading(self) -> str:
        return f"call {self.call_id} of {self.name}"


class DecisionCustomCall(DecisionCall):
    type: Literal["custom_tool_call"]  # type: ignore[assignment]
    content: str = Field(alias="input")


class DecisionCallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    content: _Content = Field(alias="output")

    def heading(self) -> str:
        return f"result of call {self.call_id}"


_Item = Annotated[
    DecisionMessage | DecisionCall | DecisionCustomCall | DecisionCallOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


class _Question(BaseModel):
    instructions: Annotated[list[_TextPart], Field(fail_fast=True)] | str
    name: str | None = None

    @property
    def text(self) -> str:
        given = self.instructions
        return given if isinstance(given, str) else "\n".join(part.text for part in given)


class PredicateQuestion(_Question):
    type: Literal["predicate"]


class DecisionChoice(BaseModel):
    value: StrictStr | StrictBool
    description: str = ""


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[DecisionChoice] = Field(min_length=2, max_length=MAX_CHOICES, fail_fast=True)


class DecisionLevel(BaseModel):
    label: str
    description: str = ""


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[DecisionLevel] = Field(min_length=2, max_length=MAX_LEVELS, fail_fast=True)


Question = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")
]


class DecisionRequest(ModelRequest):
    input: Annotated[list[_Item], Field(fail_fast=True)] | str
    questions: list[Question] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    # vLLM's options for models that are built for decisions. Only their defaults are accepted.
    joint: Literal[False] = False
    read_kwargs: Json = Field({}, max_length=0)

    def num_sequences(self) -> int:
        return len(self.questions)

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        # pydantic also lists the member of a union that it tried, such as list[...].
        place = [str(step) for step in error["loc"] if str(step).replace("_", "").isalnum()]
        return malformed(f"{'.'.join(place)}: {describe(error)}", place[0])

    def image_urls(self) -> dict[str, object]:
        """The input's images, in order, by the names that errors give them."""
        return {
            f"Part {j} of input[{i}]": part.image_url
            for i, item in enumerate(self._items())
            for j, part in enumerate(_parts(item))
            if isinstance(part, DecisionImage)
        }

    def input_text(self) -> str:
        """The input without its images. Items are named, unless the user wrote them all."""
        items = self._items()
        has_headings = any(item.heading() != "user" for item in items)
        paragraphs = []
        for item in items:
            lines = [part.text for part in _parts(item) if not isinstance(part, DecisionImage)]
            paragraphs.append("\n".join([f"[{item.heading()}]", *lines] if has_headings else lines))
        return "\n\n".join(paragraphs)

    def _items(self) -> Sequence[_Item]:
        given = self.input
        return [DecisionMessage(role="user", content=given)] if isinstance(given, str) else given


def _parts(item: _Item) -> Sequence[_Part]:
    given = item.content
    return [DecisionText(type="input_text", text=given)] if isinstance(given, str) else given
