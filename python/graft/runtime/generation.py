"""A prompt's choices: turns the engine's token ids into text and logprobs."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from graft import _core
from graft.parsers.reasoning_formats import Phase
from graft.runtime.repetition import RepetitionDetector
from graft.runtime.sampling import Sampling
from graft.text.detokenizer import Detokenizer
from graft.types.inputs import Prompt
from graft.types.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestStateStats,
    WeightVersionSpan,
)
from graft.types.sampling_params import checked_integer

# How many trailing prompt tokens a reasoning parser searches for the start of the model's turn.
_ENDING_TOKENS = 8192
# What vLLM calls weights that have never been updated.
_BASE_VERSION = "default"
# Called when a choice changes, with the number of new tokens and the seconds since its previous
# tokens (None for its first tokens, or if there are no new ones).
Observer = Callable[["Choice", int, float | None], None]


class Generation:
    """A prompt and its `n` choices."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Prompt,
        priority: int = 0,
        markers: Collection[str] = (),
    ) -> None:
        """`markers` stay in the text even if they are special tokens, for a parser to find."""
        self.model = model = sampling.model
        self.sampling = sampling
        self.prompt = prompt
        self.params = params = sampling.params
        self.rules = sampling.rules
        self.priority = checked_integer("priority", priority, -(2**63), 2**63 - 1)
        self.arrival_time = time.time()
        self.num_cached_tokens = 0
        self.error: str | None = None
        self.error_param: str | None = None  # the request field that caused the error, if any
        self.is_cut_by_pause = False  # whether a pause or a sleep aborted it
        self.observer: Observer | None = None
        self.replica: int | None = None  # the one that the client asks for
        self.num_unfinished = params.n
        # The phase at the end of the prompt. It is computed only if there are rules.
        self.reasoning_phase: Phase = "closed"
        if self.rules and self.rules.reasoning:
            self.reasoning_phase = self.rules.reasoning.phase_after(self.prompt_ending)
        # The first output of choice 0, which is the only one that carries prompt logprobs.
        self._prefill: _core.Output | None = None
        detokenizer = Detokenizer(
            model.tokenizer, prompt.token_ids, params.skip_special_tokens, markers
        )
        self.choices = [Choice(self, index, detokenizer.fork()) for index in range(params.n)]
        self._request: _core.Request | None = self._engine_request()

    @property
    def finished(self) -> bool:
        return self.num_unfinished == 0

    @property
    def awaits_prompt_logprobs(self) -> bool:
        is_pending = self._prefill is None and not self.is_cut_by_pause
        return self.params.prompt_logprobs is not None and is_pending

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

    def take_request(self) -> _core.Request:
        """Returns the engine request, once. Keeping it here would keep the adapter in memory."""
        if self.rules and self.rules.grammar:
            self.rules.matcher()  # raises if the grammar is invalid
        request, self._request = self._request, None
        assert request
        request.replica = self.replica
        if self.model.lease:
            request.adapter = self.model.lease.adapter().handle
        return request

    def metrics(self) -> RequestStateStats:
        """The stats of the first choice to start, with the token count and end time of all."""
        each = [choice.stats for choice in self.choices]
        return dataclasses.replace(
            min(each, key=lambda stats: stats.first_token_ts or float("inf")),
            num_generation_tokens=sum(choice.num_tokens for choice in self.choices),
            last_token_ts=max(stats.last_token_ts for stats in each),
        )

    def prompt_scores(self) -> "Scores | None":
        """The logprobs of each prompt token except the first, if requested and computed."""
        if self.params.prompt_logprobs is None or self._prefill is None:
            return None
        return Scores(self, self._prefill.prompt_logprobs)

    def prompt_logprobs(self) -> list[PositionLogprobs | None] | None:
        scores = self.prompt_scores()
        return None if scores is None else [None, *scores]

    def record_prefill(self, output: _core.Output) -> None:
        self.num_cached_tokens = output.num_cached_tokens
        self._prefill = output

    def record_error(self, output: _core.Output) -> None:
        self.error = output.error
        if output.no_token_allowed:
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

    def _engine_request(self) -> _core.Request:
        request = _core.Request()
        request.prompt_token_ids = self.prompt.token_ids
        request.cache_salt = self.prompt.cache_salt
        request.images = list(self.prompt.images)
        request.image_token_id = self.prompt.image_token_id
        if self.model.args.scheduling_policy == "priority":  # vLLM too ignores it otherwise
            request.priority = self.priority
        request.is_constrained = self.rules is not None
        request.num_choices = self.params.n
        request.share_sampling(self.sampling.shared)
        return request


@dataclass(frozen=True)
class Scores:
    """The logprobs of a run of tokens. They stay in the engine's compact form until iterated."""

    generation: Generation
    tokens: list[_core.TokenLogprobs]

    def __iter__(self) -> Iterator[PositionLogprobs]:
        return map(self.generation.describe, self.tokens)

    def logprobs(self) -> list[float]:
        return [token.logprob for token in self.tokens]


@dataclass(slots=True)
class Delta:
    """A choice's new output: the next piece of a stream, or the whole answer."""

    text: str
    token_ids: list[int]
    scores: Scores | None
    finish_reason: str | None
    stop_reason: int | str | None = None


class Choice:
    """One of a prompt's `n` samples.

    Tokens are processed one at a time, so the result does not depend on how the engine grouped
    them.
    """

    def __init__(self, generation: Generation, index: int, detokenizer: Detokenizer) -> None:
        params = generation.params
        self.generation = generation
        self.index = index
        self.num_tokens = 0
        self.finish_reason: str | None = None
        self.stats = RequestStateStats(arrival_time=generation.arrival_time)
        self.withheld_end_token = ""  # the token that ended the choice, if its text leaves it out
        self._stop_reason: int | str | None = None
        self._cumulative_logprob = 0.0
        self._detokenizer = detokenizer
        self._stop_strings = generation.sampling.stop_strings.fork()
        detection = params.repetition_detection
        self._repetition = RepetitionDetector(detection) if detection else None
        # Output since the last take_delta().
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._scores: list[_core.TokenLogprobs] = []

    @property
    def num_unread_tokens(self) -> int:
        return len(self._token_ids)

    def extend(self, output: _core.Output) -> None:
        """Adds the engine's output, up to the token that completes a stop string."""
        token_ids, reason = output.token_ids, output.finish_reason
        if self.index == 0 and self.num_tokens == 0:
            self.generation.record_prefill(output)
        num_before = self.num_tokens
        has_closing_token = token_ids and reason == _core.FinishReason.STOP
        self._add_tokens(token_ids[:-1] if has_closing_token else token_ids)
        if has_closing_token and not self.finish_reason:
            self._add_closing_token(token_ids[-1])
        self._token_ids += token_ids[: self.num_tokens - num_before]
        gap = self._record_time(output)
        if self.generation.params.wants_logprobs:
            self._scores += output.logprobs[: self.num_tokens - num_before]
        if reason is not None and not self.finish_reason:
            if reason == _core.FinishReason.ERROR:
                self.generation.record_error(output)
            # MaskFeeder aborts a request whose grammar fails, so the engine reports it as an abort.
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
            self._end(reason)

    def take_delta(self) -> Delta:
        """Removes and returns the output since the last take_delta() or take()."""
        wants_scores = self.generation.params.wants_logprobs
        scores = Scores(self.generation, self._scores) if wants_scores else None
        text, token_ids = "".join(self._text), self._token_ids
        self._text, self._token_ids, self._scores = [], [], []
        return Delta(text, token_ids, scores, self.finish_reason, self._stop_reason)

    def take(self) -> CompletionOutput:
        """Like take_delta(), but returns the Python API's CompletionOutput."""
        delta = self.take_delta()
        for logprob in delta.scores.logprobs() if delta.scores else ():
            self._cumulative_logprob += logprob
        return CompletionOutput(
            index=self.index,
            text=delta.text,
            token_ids=delta.token_ids,
            cumulative_logprob=self._cumulative_logprob if delta.scores else None,
            logprobs=list(delta.scores) if delta.scores else None,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            weight_versions=self.weight_versions() if delta.finish_reason else None,
        )

    def weight_versions(self) -> list[WeightVersionSpan]:
        """At most one span, since a request keeps its adapter whatever happens to the name."""
        version = self.generation.model.adapter_version or _BASE_VERSION
        return [WeightVersionSpan(version, 0, self.num_tokens)] if self.num_tokens else []

    def _end(self, reason: str) -> None:
        self.finish_reason = reason
        self.generation.num_unfinished -= 1

    def _record_time(self, output: _core.Output) -> float | None:
        """Updates the stats, and returns the seconds since the previous tokens, if any."""
        if not output.token_ids:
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

    def _add_tokens(self, token_ids: list[int]) -> None:
        params, repetition = self.generation.params, self._repetition
        for token_id in token_ids:
            self.num_tokens += 1
            if params.detokenize:
                self._add_text(self._detokenizer.push(token_id))
            if repetition and repetition.push(token_id) and self.num_tokens >= params.min_tokens:
                self.finish("repetition")
                self._stop_reason = self._stop_reason or "repetition_detected"
            if self.finish_reason:
                break

    def _add_closing_token(self, token_id: int) -> None:
        params = self.generation.params
        self.num_tokens += 1
        if params.ignore_eos or token_id != self.generation.model.tokenizer.eos_token_id:
            self._stop_reason = token_id
        if params.include_stop_str_in_output and params.detokenize:
            self._add_text(self._detokenizer.push(token_id))
        elif params.detokenize:
            self.withheld_end_token = self.generation.model.tokenizer.token_text(token_id)

    def _add_text(self, text: str) -> None:
        may_stop = self.num_tokens > self.generation.params.min_tokens
        released, match = self._stop_strings.push(text, may_stop)
        self._text.append(released)
        if match is not None:
            self._stop_reason = match
            self._end("stop")
