"""One prompt's samples, from the engine's token ids to text and logprobs."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from graft import _core
from graft.engine_sampling import engine_sampling, logprob_count
from graft.errors import InvalidRequestError
from graft.inputs import Prompt
from graft.model import Model
from graft.outputs import CompletionOutput, Logprob, PositionLogprobs, RequestStateStats
from graft.repetition import RepetitionDetector
from graft.sampling_params import SamplingParams, checked_integer
from graft.text.detokenizer import Detokenizer
from graft.text.stop_strings import StopStrings

if TYPE_CHECKING:
    from graft.structured.rules import Rules

# As far back as a reasoning parser looks for the start of the model's own turn.
_ENDING_TOKENS = 8192
# How the engine begins the one error of a running request that is the request's own fault.
_NOTHING_ALLOWED = "No token is left"

# Hears of each change to a choice: its number of new tokens, and the seconds since its last ones.
Observer = Callable[["Choice", int, float | None], None]


class Generation:
    """A prompt and its `n` choices. Each choice is one request to the engine."""

    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        params: SamplingParams,
        priority: int = 0,
        markers: Collection[str] = (),
    ) -> None:
        """`markers` stay in the text even if they are special tokens, for a parser to find."""
        self._check_task(model)
        self.model = model
        self.prompt = prompt
        self.params = params
        self.priority = checked_integer("priority", priority, -(2**63), 2**63 - 1)
        self.markers = markers
        self.arrival_time = time.time()
        self.num_cached_tokens = 0
        self.error: str | None = None
        self.error_param: str | None = None  # set if the error is that field's fault
        self.observer: Observer | None = None
        # The first choice alone scores the prompt. None until its first output.
        self._prompt_scores: list[_core.TokenLogprobs] | None = None
        self._sampling = engine_sampling(model, params, len(prompt.token_ids))
        self.rules = self._rules()
        self.choices = [Choice(self, index) for index in range(params.n)]
        self._requests = [self._engine_request(index) for index in range(params.n)]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and self._prompt_scores is None

    @functools.cached_property
    def prompt_ending(self) -> str:
        """The text that the reply continues, with its special tokens."""
        return self.model.tokenizer.decode(self.prompt.token_ids[-_ENDING_TOKENS:])

    async def ready(self) -> None:
        """Waits for the grammar, so that submitting does not block an event loop."""
        if self.rules and self.rules.grammar:
            # Other requests may be waiting for the same grammar, so it must not be cancelled.
            await asyncio.shield(asyncio.wrap_future(self.rules.grammar))
            self.rules.matcher()

    def take_requests(self) -> list[_core.Request]:
        """Gives the engine's requests, once. They keep the adapter alive, so they are not kept."""
        if self.rules and self.rules.grammar:
            self.rules.matcher()  # raises if the grammar is at fault
        requests, self._requests = self._requests, []
        if self.model.lease:
            for request in requests:
                request.adapter = self.model.lease.adapter().handle
        return requests

    def metrics(self) -> RequestStateStats:
        """Those of the choice that began first, with the tokens and the end of all."""
        each = [choice.stats for choice in self.choices]
        return dataclasses.replace(
            min(each, key=lambda stats: stats.first_token_ts or float("inf")),
            num_generation_tokens=sum(choice.num_tokens for choice in self.choices),
            last_token_ts=max(stats.last_token_ts for stats in each),
        )

    def prompt_logprobs(self) -> list[PositionLogprobs | None] | None:
        if self.params.prompt_logprobs is None or self._prompt_scores is None:
            return None
        return [None, *map(self.describe, self._prompt_scores)]

    def record_prefill(self, output: _core.Output) -> None:
        self.num_cached_tokens = output.num_cached_tokens
        self._prompt_scores = output.prompt_logprobs

    def record_error(self, message: str) -> None:
        self.error = message
        if message.startswith(_NOTHING_ALLOWED):
            self.error_param = "allowed_token_ids" if self.params.allowed_token_ids else "bad_words"

    def describe(self, scores: _core.TokenLogprobs) -> PositionLogprobs:
        ids = [scores.token_id, *scores.top_token_ids]
        values = [scores.logprob, *scores.top_logprobs]
        ranks: list[int | None] = [scores.rank, *range(1, len(ids))]
        asked = zip(self.params.logprob_token_ids or (), scores.chosen_logprobs, strict=False)
        for token_id, value in asked:
            if token_id != scores.token_id:
                ids.append(token_id)
                values.append(value)
                ranks.append(None)
        text = self.model.tokenizer.token_text if self.params.detokenize else lambda _: None
        return {
            token_id: Logprob(value, rank, text(token_id))
            for token_id, value, rank in zip(ids, values, ranks, strict=True)
        }

    def _check_task(self, model: Model) -> None:
        if model.labels:
            raise InvalidRequestError(
                "This adapter has a score head, so it cannot generate. Use classify.", "model"
            )

    def _rules(self) -> "Rules | None":
        if not self.params.structured_outputs and self.params.thinking_token_budget is None:
            return None
        from graft.structured.rules import Rules  # llguidance is loaded on first use

        return Rules(self.model, self.params, self._sampling, lambda: self.prompt_ending)

    def _engine_request(self, index: int) -> _core.Request:
        request = _core.Request()
        request.prompt_token_ids = self.prompt.token_ids
        request.cache_salt = self.prompt.cache_salt
        request.images = list(self.prompt.images)
        request.image_token_id = self.prompt.image_token_id
        if self.model.args.scheduling_policy == "priority":  # vLLM too ignores it otherwise
            request.priority = self.priority
        request.is_constrained = self.rules is not None
        self._sampling.choice_index = index
        self._sampling.prompt_logprobs = (
            None if index else logprob_count(self.model, self.params, "prompt_logprobs")
        )
        request.sampling = self._sampling  # a copy
        return request


class Choice:
    """One sample. It takes tokens one at a time, so how they were batched never shows."""

    def __init__(self, generation: Generation, index: int) -> None:
        params = generation.params
        self.generation = generation
        self.index = index
        self.num_tokens = 0
        self.finish_reason: str | None = None
        self.stats = RequestStateStats(arrival_time=generation.arrival_time)
        self._stop_reason: int | str | None = None
        self._cumulative_logprob = 0.0
        self._detokenizer = Detokenizer(
            generation.model.tokenizer,
            generation.prompt.token_ids,
            params.skip_special_tokens,
            generation.markers,
        )
        self._stop_strings = StopStrings(params.stop or (), params.include_stop_str_in_output)
        detection = params.repetition_detection
        self._repetition = RepetitionDetector(detection) if detection else None
        # What take() has not handed out yet.
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._scores: list[_core.TokenLogprobs] = []

    def extend(self, output: _core.Output) -> None:
        """Adds the engine's output, up to the token that completes a stop string."""
        token_ids, reason = output.token_ids, output.finish_reason
        if self.index == 0 and self.num_tokens == 0:
            self.generation.record_prefill(output)
        num_before = self.num_tokens
        for position, token_id in enumerate(token_ids, 1):
            self._token_ids.append(token_id)
            self.num_tokens += 1
            if position == len(token_ids) and reason == _core.FinishReason.STOP:
                self._add_closing_token(token_id)
            else:
                self._add_text_of(token_id)
                self._detect_repetition(token_id)
            if self.finish_reason:
                break
        gap = self._record_time(output)
        if self.generation.params.wants_logprobs:
            self._scores += output.logprobs[: self.num_tokens - num_before]
        if reason is not None and not self.finish_reason:
            if reason == _core.FinishReason.ERROR:
                self.generation.record_error(output.error)
            # The engine knows a request whose grammar failed only as one that was aborted.
            has_failed = reason == _core.FinishReason.ABORT and self.generation.error is not None
            self.finish("error" if has_failed else reason.name.lower())
        if observer := self.generation.observer:
            observer(self, self.num_tokens - num_before, gap)

    def abort(self) -> None:
        self.finish("abort")
        if observer := self.generation.observer:
            observer(self, 0, None)

    def finish(self, reason: str) -> None:
        if not self.finish_reason:
            self._add_text(self._detokenizer.flush())
        if not self.finish_reason:
            self._text.append(self._stop_strings.flush())
            self.finish_reason = reason

    def take(self) -> CompletionOutput:
        """Everything since the last call: a stream's next piece, or the whole answer at once."""
        logprobs, cumulative = None, None
        if self.generation.params.wants_logprobs:
            logprobs = [self.generation.describe(scores) for scores in self._scores]
            for scores in self._scores:
                self._cumulative_logprob += scores.logprob
            cumulative = self._cumulative_logprob
        output = CompletionOutput(
            index=self.index,
            text="".join(self._text),
            token_ids=self._token_ids,
            cumulative_logprob=cumulative,
            logprobs=logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        self._text, self._token_ids, self._scores = [], [], []
        return output

    def _record_time(self, output: _core.Output) -> float | None:
        """Gives the time since the tokens before, if there were any."""
        if not output.token_ids and not output.label_logits:
            return None
        stats, now = self.stats, time.monotonic()
        previous, stats.last_token_ts = stats.last_token_ts, now
        stats.num_generation_tokens = self.num_tokens
        if previous:
            return now - previous
        stats.scheduled_ts = min(now, stats.queued_ts + output.queued_seconds)
        stats.first_token_ts = now
        stats.first_token_latency = time.time() - stats.arrival_time
        return None

    def _detect_repetition(self, token_id: int) -> None:
        repeats = self._repetition and self._repetition.push(token_id)
        if repeats and self.num_tokens >= self.generation.params.min_tokens:
            self.finish("repetition")
            self._stop_reason = self._stop_reason or "repetition_detected"

    def _add_closing_token(self, token_id: int) -> None:
        params = self.generation.params
        if params.ignore_eos or token_id != self.generation.model.tokenizer.eos_token_id:
            self._stop_reason = token_id
        if params.include_stop_str_in_output:
            self._add_text_of(token_id)

    def _add_text_of(self, token_id: int) -> None:
        if self.generation.params.detokenize:
            self._add_text(self._detokenizer.push(token_id))

    def _add_text(self, text: str) -> None:
        may_stop = self.num_tokens > self.generation.params.min_tokens
        released, match = self._stop_strings.push(text, may_stop)
        self._text.append(released)
        if match is not None:
            self.finish_reason, self._stop_reason = "stop", match
