"""The types of request fields. Their ranges are checked by SamplingParams."""

from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, StrictInt

from graft.errors import InvalidRequestError
from graft.files import Json
from graft.prompts import Truncation
from graft.sampling_params import INT32_MAX, checked_integer

# Fields that would change the answer and that graft lacks, with the values that ask for nothing.
# Any other unknown field is ignored, as in vLLM.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"}, {"type": "text", "json_schema": None}),
    "structured_outputs": (),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "use_beam_search": (False,),
    "best_of": (1,),
    "bad_words": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "thinking_token_budget": (),
    "suffix": ("",),
    "prompt_embeds": (),
    "priority": (0,),
    "chat_template": (),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
}


def _one_of(description: str) -> GetPydanticSchema:
    """Makes a union fail with one message, not with one for each member."""
    error = {"custom_error_type": "union", "custom_error_message": f"Input should be {description}"}
    return GetPydanticSchema(lambda source, handler: {**handler(source), **error})


# Stopping at the first bad item keeps a long list from costing an error for each.
_FAIL_FAST = Field(fail_fast=True)
Strings = Annotated[list[str], _FAIL_FAST]
TokenIds = Annotated[list[StrictInt], _FAIL_FAST]
Objects = Annotated[list[Json], _FAIL_FAST]
Prompts = Annotated[
    str | TokenIds | Strings | Annotated[list[TokenIds], _FAIL_FAST],
    _one_of("a string, a list of token ids, or a list of either"),
]


def each_prompt(name: str, given: Prompts) -> list[str | list[int]]:
    if not isinstance(given, str) and not given:
        raise InvalidRequestError(f"{name} is an empty list. Send at least one prompt.", name)
    is_single = isinstance(given, str) or isinstance(given[0], int)
    return cast("list[str | list[int]]", [given] if is_single else given)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(BaseModel):
    """Fields that pass to SamplingParams under the same name. None takes the default."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Annotated[str | Strings, _one_of("a string or a list of strings")] = []
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, Any] | None = None
    allowed_token_ids: TokenIds | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None


class ModelRequest(BaseModel):
    """The fields of every route that runs the model."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    request_id: str | None = None

    def truncation(self, room: int) -> Truncation | None:
        size = self.truncate_prompt_tokens
        if size is None:
            return None
        if size == -1:
            size = max(1, room)
        size = checked_integer("truncate_prompt_tokens", size, 1, INT32_MAX)
        return Truncation(size, self.truncation_side)


class GenerationRequest(ModelRequest, SamplingFields):
    model_config = ConfigDict(extra="allow")

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool = False

    def check_supported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        if self.stream_options is not None and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs:
            raise InvalidRequestError(
                "prompt_logprobs is not available when stream is true.", "prompt_logprobs"
            )


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest):
    messages: Objects
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    documents: Objects | None = None
    tools: Objects | None = None
    tool_choice: Annotated[str | Json, _one_of("a string or an object")] = "auto"

    def check_supported(self) -> None:
        super().check_supported()
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise InvalidRequestError(
                'tool_choice must be "none": graft shows tools to the model, but does not parse '
                'tool calls. With tools, the default is "auto".',
                "tool_choice",
            )
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")


class ClassifyRequest(ModelRequest):
    input: Prompts | None = None
    messages: Objects | None = None
    use_activation: bool = True
    add_special_tokens: bool | None = None  # true for `input`, false for `messages`
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    # A classifier is trained on the start of a text that is too long.
    truncation_side: Literal["left", "right"] = "right"


class UnloadRequest(BaseModel):
    lora_name: str = ""


class LoadRequest(UnloadRequest):
    lora_path: str = ""
    load_inplace: bool = False
