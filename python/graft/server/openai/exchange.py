"""The parts of a reply that chat and completions share: id, choices, usage and chunks."""

import abc
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from graft._core import __version__
from graft.base.files import Json
from graft.runtime.generation import Choice, Delta, Generation
from graft.server.context import Target
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.logprobs import LogprobWriter
from graft.server.openai.protocol import (
    GenerationRequest,
    ModelRequest,
    StreamOptions,
)
from graft.server.transport.exchange import StreamableExchange

# vLLM writes these as null unless a feature that graft lacks is in use.
_NULL_IN_REPLY = dict.fromkeys(
    ("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics")
)
_NULL_IN_DETAILS = dict.fromkeys(("created_cache_tokens", "multimodal_tokens"))
_NULL_IN_USAGE = dict.fromkeys(("prompt_tokens_details", "completion_tokens_details"))
_NULL_IN_CHOICE = dict.fromkeys(("routed_experts", "weight_versions"))


class GenerationExchange(StreamableExchange):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    reports_aborts = True

    def __init__(self, bound: BoundRequest[GenerationRequest]) -> None:
        target, request = bound.target, bound.request
        self._model_fields = model_fields(target)
        self._reports_cached_tokens = target.args.enable_prompt_tokens_details
        self._common = request
        request.check_supported()
        self._id = f"{self.id_prefix}-{bound.id}"
        self._created = int(time.time())
        as_ids = request.return_tokens_as_token_ids
        if as_ids is None:
            as_ids = target.args.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(target.model.tokenizer, as_ids)
        options = request.stream_options or StreamOptions()
        forced = target.args.enable_force_include_usage
        self._closing_usage = forced or options.include_usage
        self._running_usage = forced or (options.include_usage and options.continuous_usage_stats)
        self.streamed = request.stream
        self._indices: dict[Choice, int] = {}
        self._opened: set[Choice] = set()

    def reply(self) -> Json:
        """Each choice is encoded only as the reply is written, to bound the memory."""
        choices = (
            _NULL_IN_CHOICE | self._whole_choice(one, one.take_delta()) for one in self._indices
        )
        return self._frame(self.reply_object, choices) | self._totals() | _NULL_IN_REPLY

    def pending_size(self, choice: Choice) -> int:
        generation = choice.generation
        size = (choice.num_unread_tokens or 1) * (1 + generation.sampling.num_candidates)
        if self._common.repeats_prompt() and choice not in self._opened:
            width = 1 + generation.sampling.num_prompt_candidates
            size += len(generation.prompt.token_ids) * width
        return size

    def take_chunks(self, choice: Choice) -> Callable[[], list[Json]]:
        is_first, num_tokens = choice not in self._opened, choice.num_tokens
        delta = choice.take_delta()
        self._opened.add(choice)

        def write() -> list[Json]:
            chunks = self._chunks(choice, delta, is_first)
            if self._running_usage:
                for chunk in chunks:
                    chunk["usage"] = _token_counts(
                        len(choice.generation.prompt.token_ids), num_tokens
                    )
            return chunks

        return write

    def closing_chunks(self) -> list[Json]:
        if not self._closing_usage:
            return []
        return [self._frame(self.chunk_object, []) | self._totals()]

    @abc.abstractmethod
    def _whole_choice(self, choice: Choice, delta: Delta) -> Json: ...

    @abc.abstractmethod
    def _chunks(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]: ...

    def _set_generations(self, generations: Sequence[Generation]) -> None:
        self.generations = generations
        choices = (choice for generation in generations for choice in generation.choices)
        self._indices = {choice: index for index, choice in enumerate(choices)}

    def _frame(self, kind: str, choices: Iterable[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            **self._model_fields,
            "choices": choices,
        }

    def _choice_fields(self, choice: Choice, delta: Delta) -> Json:
        fields: Json = {
            "index": self._indices[choice],
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self._common.return_token_ids else None,
        }
        if self._common.return_weight_versions and delta.finish_reason:
            fields["weight_versions"] = list(map(dataclasses.asdict, choice.weight_versions()))
        return fields

    def _prompt_fields(self, generation: Generation) -> Json:
        wants_ids = self._common.return_token_ids
        return {
            "prompt_logprobs": self._logprobs.for_prompt(generation.prompt_scores()),
            "prompt_token_ids": generation.prompt.token_ids if wants_ids else None,
        }

    def _totals(self) -> Json:
        usage = _usage_of(self.generations)
        if self._reports_cached_tokens:
            cached = sum(generation.num_cached_tokens for generation in self.generations)
            usage["prompt_tokens_details"] = {"cached_tokens": cached} | _NULL_IN_DETAILS
        return {"usage": usage, "system_fingerprint": f"graft-{__version__}"}


def model_fields(target: Target) -> Json:
    """Says what made a reply."""
    version = target.model.adapter_version
    return {"model": target.name} | ({"adapter_version": version} if version else {})


def list_reply(
    id_prefix: str,
    bound: BoundRequest[ModelRequest],
    generations: Sequence[Generation],
    items: list[Json],
) -> Json:
    """The reply of a route that gives one item for each prompt."""
    return {
        "id": f"{id_prefix}-{bound.id}",
        "object": "list",
        "created": int(time.time()),
        **model_fields(bound.target),
        "data": [{"index": index} | item for index, item in enumerate(items)],
        "usage": _usage_of(generations),
    }


def _usage_of(generations: Sequence[Generation]) -> Json:
    counts = _token_counts(
        sum(len(generation.prompt.token_ids) for generation in generations),
        sum(choice.num_tokens for generation in generations for choice in generation.choices),
    )
    return counts | _NULL_IN_USAGE


def prompt_usage(num_tokens: int) -> Json:
    return _token_counts(num_tokens, 0) | _NULL_IN_USAGE


def _token_counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }
