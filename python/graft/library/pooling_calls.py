"""Converts the Python API's arguments for a Pooling, and a Pooling into its outputs."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from graft import _core
from graft.errors import InvalidRequestError, brief
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling, no_values
from graft.runtime.pooling_inputs import Field, InputMaker, InputOptions, truncation_of
from graft.runtime.prompts import PromptOptions, checked_text, make_prompt
from graft.types.inputs import Prompt
from graft.types.outputs import PoolingOutput, PoolingRequestOutput
from graft.types.pooling_params import PoolingParams

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result", bound=PoolingRequestOutput[Any])
TokenizationKwargs = Mapping[str, Any] | None

_TOKENIZATION_KEYS = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("truncation", "max_length"),  # as transformers' tokenizers name them
)
_REMEDY = "pass truncate_prompt_tokens=-1"


def checked(params: PoolingParams | None, task: str | None = None) -> PoolingParams:
    """A copy, whose fields are checked again. `task` is the one that the method implies."""
    if not isinstance(params, PoolingParams | None):
        raise InvalidRequestError(
            f"pooling_params must be a PoolingParams, not {brief(params)}.", "pooling_params"
        )
    params = params or PoolingParams()
    if task and params.task not in (None, task):
        raise InvalidRequestError(
            f"pooling_params.task is {brief(params.task)}, but the call is for {brief(task)}. "
            "Leave it unset.",
            "task",
        )
    changes: dict[str, Any] = {"task": task or params.task}
    return dataclasses.replace(params, **changes)


def input_options(
    model: Model, params: PoolingParams, tokenization: TokenizationKwargs, salt: str | None = None
) -> InputOptions:
    given = {key: value for key, value in (tokenization or {}).items() if value is not None}
    for key in given.keys() - _TOKENIZATION_KEYS:
        if given[key] not in (False, "do_not_pad"):
            raise InvalidRequestError(
                f"tokenization_kwargs takes {', '.join(_TOKENIZATION_KEYS)}, not {brief(key)}.",
                "tokenization_kwargs",
            )
    size = given.get("truncate_prompt_tokens", params.truncate_prompt_tokens)
    if size is None and given.get("truncation") not in (None, False, "do_not_truncate"):
        size = given.get("max_length", -1)
    side = given.get("truncation_side", "right")
    if side not in ("left", "right"):
        raise InvalidRequestError(
            f"truncation_side must be left or right, not {brief(side)}.", "truncation_side"
        )
    truncation, special = truncation_of(model, size, side), given.get("add_special_tokens")
    return InputOptions(special, truncation, params.prompt_name, salt or "", remedy=_REMEDY)


def to_pooling(
    model: Model,
    inputs: Mapping[int, Mapping[str, Any]],
    images: Mapping[int, Sequence[_core.Image]],
    params: PoolingParams,
    options: InputOptions,
    priority: int = 0,
) -> Pooling:
    """`inputs` has each prompt's fields, and `images` its images, by its index in the call."""
    task = model.pooling_task(params.task)
    sources: dict[int, Any] = {
        index: one.get("prompt") if one.get("prompt_token_ids") is None else one["prompt_token_ids"]
        for index, one in inputs.items()
    }
    plain = [index for index in inputs if not images.get(index)]
    made = InputMaker(model, options).of_sources(
        Field("prompts", plain), [sources[i] for i in plain]
    )
    prompts: dict[int, Prompt] = dict(zip(plain, made, strict=True))
    special = options.add_special_tokens is not False
    with_images = PromptOptions(special, options.cache_salt, options.truncation, 0)
    for index, fields in inputs.items():
        if index not in prompts:
            prompts[index] = make_prompt(model, sources[index], with_images, images[index])
        if salt := fields.get("cache_salt"):
            salt = checked_text("cache_salt", salt)
            prompts[index] = dataclasses.replace(prompts[index], cache_salt=salt)
    return Pooling(model, task, [prompts[index] for index in inputs], params, priority)


def request_output(
    kind: type[_Result], request_id: str, pooling: Pooling, inputs: Sequence[int], outputs: object
) -> _Result:
    """`inputs` are the indexes of the pooling's prompts that `outputs` comes from."""
    ends = [pooling.outputs[index] for index in inputs]
    error = next(filter(None, (end.error if end else "abort" for end in ends)), None)
    if error and all(ends):
        logger.error("Request %s failed: %s", brief(request_id), error)
    return kind(
        request_id=request_id,
        outputs=outputs,
        prompt_token_ids=[one for index in inputs for one in pooling.prompts[index].token_ids],
        num_cached_tokens=sum(end.num_cached_tokens for end in ends if end),
        finished=True,
        adapter_version=pooling.model.adapter_version,
        error=error,
    )


def plain_output(
    request_id: str, pooling: Pooling, index: int = 0
) -> PoolingRequestOutput[PoolingOutput]:
    values = PoolingOutput(pooling.values(index))
    return request_output(PoolingRequestOutput, request_id, pooling, [index], values)


def unstarted_output(request_id: str, error: str) -> PoolingRequestOutput[PoolingOutput]:
    """For a request that ended before it reached the engine."""
    nothing = PoolingOutput(no_values())
    return PoolingRequestOutput(request_id, nothing, [], 0, finished=True, error=error)
