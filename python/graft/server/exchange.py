"""What the two generating routes share: one request's way to the engine, and its reply's frame."""

import abc
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar

from graft._core import __version__
from graft.engine_sampling import Sampling
from graft.errors import InvalidRequestError
from graft.files import Json
from graft.generation import Choice, Delta, Generation
from graft.sampling_params import RepetitionDetectionParams, SamplingParams
from graft.server.logprobs import LogprobWriter
from graft.server.order import MAX_SEQUENCES, Order
from graft.server.protocol import GenerationRequest, ModelRequest, SamplingFields, StreamOptions

# vLLM writes these as null unless a feature that graft lacks is in use.
_NULL_IN_REPLY = dict.fromkeys(
    ("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics")
)
_NULL_IN_DETAILS = dict.fromkeys(("created_cache_tokens", "multimodal_tokens"))
_NULL_IN_CHOICE = dict.fromkeys(("routed_experts", "weight_versions"))


class Exchange(abc.ABC):
    """One request and its reply. The constructor raises whatever is wrong with the request."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, order: Order[GenerationRequest]) -> None:
        target, request = order.target, order.request
        self._order = order
        self._target = target
        self._common = request
        request.check_supported()
        self._id = f"{self.id_prefix}-{order.id}"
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
        self.generations: list[Generation] = []
        self._indices: dict[Choice, int] = {}
        self._opened: set[Choice] = set()

    def reply(self) -> Json:
        """The whole reply, once every choice has finished. Each is made as it is written."""
        choices = (
            self._whole_choice(one, one.take_delta()) | _NULL_IN_CHOICE for one in self._indices
        )
        return self._frame(self.reply_object, choices) | self._totals() | _NULL_IN_REPLY

    def size_of_news(self, choice: Choice) -> int:
        """About how many tokens and logprobs its next piece would carry."""
        generation = choice.generation
        size = (choice.num_untaken or 1) * (1 + generation.sampling.num_candidates)
        if self._common.repeats_prompt() and choice not in self._opened:
            width = 1 + generation.sampling.num_prompt_candidates
            size += len(generation.prompt.token_ids) * width
        return size

    def take_chunks(self, choice: Choice) -> Callable[[], list[Json]]:
        """Takes what `choice` has gained. The result makes the stream's events, on any thread."""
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

    def _prepare(
        self,
        sources: Sequence[str | list[int]],
        *,
        add_special_tokens: bool,
        max_tokens: int | None,
        markers: Collection[str] = (),
        **fields: object,
    ) -> None:
        """Makes a generation of each prompt. `fields` are the route's own SamplingParams."""
        model, request = self._target.model, self._common
        given = {name: getattr(request, name) for name in SamplingFields.model_fields}
        if detection := request.repetition_detection:
            given["repetition_detection"] = RepetitionDetectionParams(**detection.model_dump())
        given |= {"max_tokens": max_tokens, **fields}
        given = {name: value for name, value in given.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **model.defaults.values, **given})
        if cap := model.defaults.max_tokens_cap:
            params.max_tokens = min(params.max_tokens or cap, cap)
            params.min_tokens = min(params.min_tokens, cap)
        if len(sources) * params.n > MAX_SEQUENCES:
            raise InvalidRequestError(
                f"n times the number of prompts must be at most {MAX_SEQUENCES}, not "
                f"{len(sources) * params.n}. Split the request.",
                "n",
            )
        truncation = request.truncation(model.max_model_len - (max_tokens or 1))
        sampling = Sampling(model, params)
        for source in sources:
            prompt = self._order.prompt(source, add_special_tokens, truncation, max_tokens or 1)
            self.generations.append(Generation(sampling, prompt, request.priority, markers))
        choices = (choice for generation in self.generations for choice in generation.choices)
        self._indices = {choice: index for index, choice in enumerate(choices)}

    def _frame(self, kind: str, choices: Iterable[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._target.name,
            "choices": choices,
        }

    def _choice_fields(self, choice: Choice, delta: Delta) -> Json:
        return {
            "index": self._indices[choice],
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self._common.return_token_ids else None,
        }

    def _prompt_fields(self, generation: Generation) -> Json:
        wants_ids = self._common.return_token_ids
        return {
            "prompt_logprobs": self._logprobs.for_prompt(generation.prompt_scores()),
            "prompt_token_ids": generation.prompt.token_ids if wants_ids else None,
        }

    def _totals(self) -> Json:
        usage = _usage_of(self.generations)
        if self._target.args.enable_prompt_tokens_details:
            cached = sum(generation.num_cached_tokens for generation in self.generations)
            usage["prompt_tokens_details"] = {"cached_tokens": cached} | _NULL_IN_DETAILS
        return {"usage": usage, "system_fingerprint": f"graft-{__version__}"}


def list_reply(
    id_prefix: str, order: Order[ModelRequest], generations: Sequence[Generation], items: list[Json]
) -> Json:
    """The reply of a route that gives one item for each prompt."""
    return {
        "id": f"{id_prefix}-{order.id}",
        "object": "list",
        "created": int(time.time()),
        "model": order.target.name,
        "data": [{"index": index} | item for index, item in enumerate(items)],
        "usage": _usage_of(generations),
    }


def _usage_of(generations: Sequence[Generation]) -> Json:
    counts = _token_counts(
        sum(len(generation.prompt.token_ids) for generation in generations),
        sum(choice.num_tokens for generation in generations for choice in generation.choices),
    )
    return counts | {"prompt_tokens_details": None, "completion_tokens_details": None}


def _token_counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }
