"""Converts the Python API's arguments for a Generation, and a Generation into its outputs."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from graft import _core
from graft.errors import InvalidRequestError, brief
from graft.runtime import tracing
from graft.runtime.generation import Generation
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.prompts import PromptOptions, Truncation, make_prompt
from graft.types.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from graft.types.inputs import Prompt, PromptType
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import CompletionOutput, RequestOutput
from graft.types.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
LoRAArgument = AnyLoRA | Sequence[AnyLoRA | None] | None

_SOURCES = {"prompt", "prompt_token_ids"}
# multi_modal_uuids is ignored: vLLM uses it as a cache key, and graft keys images by their pixels.
_EXTRAS = {"cache_salt", "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"}


def each_prompt(prompts: PromptType | Sequence[PromptType]) -> list[PromptType]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)


def one_per_prompt(name: str, given: _T | Sequence[_T], num_prompts: int) -> list[_T]:
    if not isinstance(given, Sequence):
        return [given] * num_prompts
    if len(given) != num_prompts:
        raise InvalidRequestError(
            f"{name} has {len(given)} items for {num_prompts} prompts. Give one for all, or one "
            "for each.",
            name,
        )
    return list(given)


def prompt_fields(given: object) -> Mapping[str, Any]:
    fields = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(fields, Mapping) or not fields.keys() & _SOURCES:
        raise InvalidRequestError(
            "A prompt is a string, {'prompt': text} or {'prompt_token_ids': ids}, not "
            f"{brief(given)}.",
            "prompt",
        )
    for key in fields.keys() - _SOURCES - _EXTRAS:
        if fields[key] is not None:
            raise InvalidRequestError(f"{key} is not supported in a prompt.", key)
    return fields


def image_arguments(fields: Mapping[str, Any]) -> tuple[object, Any]:
    """The arguments for ImageLoader.of_data."""
    return fields.get("multi_modal_data"), fields.get("mm_processor_kwargs")


def to_prompt(
    model: Model,
    fields: Mapping[str, Any],
    images: Sequence[_core.Image],
    params: SamplingParams,
) -> Prompt:
    ids = fields.get("prompt_token_ids")
    source: Any = fields.get("prompt") if ids is None else ids
    options = prompt_options(model, params, add_special_tokens=True, salt=fields.get("cache_salt"))
    return make_prompt(model, source, options, images)


def prompt_options(
    model: Model,
    params: SamplingParams,
    *,
    add_special_tokens: bool,
    salt: str | None = None,
) -> PromptOptions:
    size = params.truncate_prompt_tokens
    if size == -1:
        size = max(1, model.max_model_len - (params.max_tokens or 1))
    truncation = None if size is None else Truncation(size, "left")
    return PromptOptions(add_special_tokens, salt, truncation)


def checked(params: SamplingParams) -> SamplingParams:
    """A copy, whose fields are checked again: they may have been assigned since construction."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(
            f"sampling_params must be a SamplingParams, not {brief(params)}.", "sampling_params"
        )
    return dataclasses.replace(params)


def trace(
    work: Generation | Pooling,
    request_id: object,
    lora: AnyLoRA | None,
    headers: Mapping[str, str] | None = None,
) -> None:
    tracing.trace(work, str(request_id), lora.name if lora else None, headers)


def request_output(
    request_id: str,
    generation: Generation,
    lora: AnyLoRA | None,
    outputs: list[CompletionOutput],
    *,
    finished: bool = True,
) -> RequestOutput:
    """Builds a RequestOutput. The caller fills in prompt_logprobs."""
    if finished:
        log_failure(request_id, generation)
    return RequestOutput(
        request_id=request_id,
        prompt=generation.prompt.text,
        prompt_token_ids=generation.prompt.token_ids,
        prompt_logprobs=None,
        outputs=outputs,
        finished=finished,
        lora_request=lora,
        num_cached_tokens=generation.num_cached_tokens,
        metrics=generation.metrics(),
        adapter_version=generation.model.adapter_version,
    )


def beam_search_output(
    request_id: str,
    generation: Generation,
    prompt: PromptType,
    lora: AnyLoRA | None,
    params: BeamSearchParams,
) -> BeamSearchOutput:
    log_failure(request_id, generation)
    sequences = []
    for beam in (choice.take() for choice in generation.choices):
        if not beam.token_ids and beam.finish_reason == "length":
            break  # there are fewer sequences than beams
        tokens = generation.prompt.token_ids + beam.token_ids
        sequences.append(
            BeamSearchSequence(
                orig_prompt=prompt,
                tokens=tokens,
                logprobs=beam.logprobs or [],
                lora_request=lora,
                cum_logprob=beam.cumulative_logprob or 0.0,
                text=generation.model.tokenizer.decode(tokens, params.skip_special_tokens),
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
            )
        )
    return BeamSearchOutput(sequences)


def log_failure(request_id: str, generation: Generation) -> None:
    if generation.error is not None:
        logger.error("Request %s failed: %s", brief(request_id), generation.error)
