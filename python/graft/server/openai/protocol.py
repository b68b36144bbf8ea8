"""The types of request fields. Their ranges are checked by SamplingParams."""

from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, StrictInt

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.prompts import Truncation
from graft.server.openai.constraints import ConstraintFields
from graft.server.transport.body import RequestBody
from graft.types.sampling_params import INT32_MAX, checked_integer

# Unsupported fields that would change the answer, each with the no-op values that are accepted. Any
# other unknown field is ignored, as in vLLM.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "logits_processors": ([],),
    "suffix": ("",),
    "prompt_embeds": (),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "media_io_kwargs": ({},),
    "watermarking": (False,),
    "vllm_xargs": ({},),
}


def one_of(description: str) -> GetPydanticSchema:
    """Makes a union fail with one message, not with one for each member."""
    error = {"custom_error_type": "union", "custom_error_message": f"Input should be {description}"}
    return GetPydanticSchema(lambda source, handler: {**handler(source), **error})


# Stopping at the first bad item keeps a long list from costing an error for each.
_FAIL_FAST = Field(fail_fast=True)
Strings = Annotated[list[str], _FAIL_FAST]
TokenIds = Annotated[list[StrictInt], _FAIL_FAST]
Objects = Annotated[list[Json], _FAIL_FAST]
_TokenIdLists = Annotated[list[TokenIds], _FAIL_FAST]
Prompts = Annotated[
    str | TokenIds | Strings | _TokenIdLists,
    one_of("a string, a list of token ids, or a list of either"),
]


def each_prompt(name: str, given: Prompts) -> list[str | list[int]]:
    if not isinstance(given, str) and not given:
        raise InvalidRequestError(f"{name} is an empty list. Send at least one prompt.", name)
    return cast("list[str | list[int]]", [given] if _is_one_prompt(given) else given)


def _is_one_prompt(given: Prompts) -> bool:
    return isinstance(given, str) or not given or isinstance(given[0], int)


def _num_prompts(given: Prompts) -> int:
    return 1 if _is_one_prompt(given) else len(given)


class RepetitionDetection(BaseModel):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(BaseModel):
    """Sampling parameters, with the same meanings as in vLLM. Null selects the default."""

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
    stop: Annotated[str | Strings, one_of("a string or a list of strings")] = []
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, Any] | None = None
    allowed_token_ids: TokenIds | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    thinking_token_budget: int | None = None


class ModelRequest(RequestBody):
    """The fields of every route that names a model."""

    model: str | None = None
    cache_salt: str | None = None
    request_id: str | None = None
    priority: int = 0


class PromptRequest(ModelRequest):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def truncation(self, room: int) -> Truncation | None:
        size = self.truncate_prompt_tokens
        if size is None:
            return None
        if size == -1:
            size = max(1, room)
        size = checked_integer("truncate_prompt_tokens", size, 1, INT32_MAX)
        return Truncation(size, self.truncation_side)


class GenerationRequest(PromptRequest, SamplingFields, ConstraintFields):
    model_config = ConfigDict(extra="allow")

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool = False
    return_weight_versions: bool = False
    repetition_detection: RepetitionDetection | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0

    def num_sequences(self) -> int:
        return self.n or 1

    def repeats_prompt(self) -> bool:
        """Whether the reply grows with the prompt."""
        return self.echo or self.return_token_ids or self.prompt_logprobs is not None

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

    def num_sequences(self) -> int:
        return super().num_sequences() * _num_prompts(self.prompt)

    def check_supported(self) -> None:
        super().check_supported()
        if self.logprob_token_ids and self.logprobs is None:
            raise InvalidRequestError("logprob_token_ids needs logprobs.", "logprob_token_ids")


class ConversationFields(BaseModel):
    """The fields of every route that takes messages."""

    messages: Objects | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    documents: Objects | None = None
    tools: Objects | None = None
    mm_processor_kwargs: Json = {}


class ChatRequest(GenerationRequest, ConversationFields):
    messages: Objects
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    tool_choice: Annotated[str | Json | None, one_of("a string or an object")] = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def repeats_prompt(self) -> bool:
        return super().repeats_prompt() or self.return_prompt_text

    def check_supported(self) -> None:
        super().check_supported()
        for name in ("top_logprobs", "logprob_token_ids"):
            if getattr(self, name) and not self.logprobs:
                raise InvalidRequestError(f"{name} needs logprobs to be true.", name)


class ScoringRequest(ModelRequest):
    query: Annotated[str | TokenIds, one_of("a string or a list of token ids")]
    items: Annotated[Strings | _TokenIdLists, one_of("a list of strings or of token id lists")]
    label_token_ids: TokenIds
    apply_softmax: bool = True
    item_first: bool = False
    add_special_tokens: bool = True

    def num_sequences(self) -> int:
        return len(self.items)


class TokenizeRequest(ModelRequest, ConversationFields):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # true for `prompt`, false for `messages`
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
