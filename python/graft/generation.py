"""One prompt's samples, from the engine's token ids to text and logprobs."""

from graft import _core
from graft.errors import InvalidRequestError
from graft.inputs import Prompt
from graft.model import Model
from graft.outputs import CompletionOutput, Logprob, PositionLogprobs
from graft.sampling_params import SamplingParams
from graft.text.detokenizer import Detokenizer
from graft.text.stop_strings import StopStrings

_FIELDS_PASSED_ON = (
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class Generation:
    """A prompt and its `n` choices. Each choice is one request to the engine."""

    def __init__(self, model: Model, prompt: Prompt, params: SamplingParams) -> None:
        self._check_task(model)
        self.model = model
        self.prompt = prompt
        self.params = params
        self.num_cached_tokens = 0
        self.error: str | None = None
        # The first choice alone scores the prompt. None until its first output.
        self._prompt_scores: list[_core.TokenLogprobs] | None = None
        self.choices = [Choice(self, index) for index in range(params.n)]
        self._requests = [self._engine_request(index) for index in range(params.n)]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and self._prompt_scores is None

    def take_requests(self) -> list[_core.Request]:
        """Gives the engine's requests, once. They keep the adapter alive, so they are not kept."""
        requests, self._requests = self._requests, []
        if self.model.lease:
            for request in requests:
                request.adapter = self.model.lease.adapter().handle
        return requests

    def prompt_logprobs(self) -> list[PositionLogprobs | None] | None:
        if self.params.prompt_logprobs is None or self._prompt_scores is None:
            return None
        return [None, *map(self.describe, self._prompt_scores)]

    def record_prefill(self, output: _core.Output) -> None:
        self.num_cached_tokens = output.num_cached_tokens
        self._prompt_scores = output.prompt_logprobs

    def describe(self, scores: _core.TokenLogprobs) -> PositionLogprobs:
        ids = [scores.token_id, *scores.top_token_ids]
        values = [scores.logprob, *scores.top_logprobs]
        ranks = [scores.rank, *range(1, len(ids))]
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

    def _engine_request(self, index: int) -> _core.Request:
        sampling = self._engine_sampling()
        sampling.choice_index = index
        if index == 0:
            sampling.prompt_logprobs = self._logprob_count("prompt_logprobs")
        request = _core.Request()
        request.prompt_token_ids = self.prompt.token_ids
        request.cache_salt = self.prompt.cache_salt
        request.sampling = sampling
        return request

    def _engine_sampling(self) -> _core.SamplingParams:
        params, sampling = self.params, _core.SamplingParams()
        for name in _FIELDS_PASSED_ON:
            setattr(sampling, name, getattr(params, name))
        room = self.model.max_model_len - len(self.prompt.token_ids)
        sampling.max_tokens = min(params.max_tokens or room, room)
        sampling.min_tokens = min(params.min_tokens, room)
        sampling.seed = None if params.seed is None else params.seed % 2**64
        sampling.ignore_eos = bool(params.ignore_eos)
        sampling.logit_bias = params.logit_bias or {}
        sampling.allowed_token_ids = params.allowed_token_ids or []
        sampling.logprobs = self._logprob_count("logprobs")
        # The engine knows the end tokens of the model's configs, but not the tokenizer's.
        eos = self.model.tokenizer.eos_token_id
        stop_token_ids = list(params.stop_token_ids or [])
        if not params.ignore_eos and eos is not None and eos < self.model.vocab_size:
            stop_token_ids.append(eos)
        sampling.stop_token_ids = stop_token_ids
        return sampling

    def _logprob_count(self, name: str) -> int | None:
        asked: int | None = getattr(self.params, name)
        if asked is None:
            return None
        count = self.model.vocab_size if asked == -1 else asked
        if count > self.model.max_logprobs:
            raise InvalidRequestError(
                f"{name} asks for {count} candidates per token, but the most allowed is "
                f"{self.model.max_logprobs}. Ask for fewer, or raise --max-logprobs.",
                name,
            )
        return min(count, self.model.vocab_size)


class Choice:
    """One sample. It takes tokens one at a time, so how they were batched never shows."""

    def __init__(self, generation: Generation, index: int) -> None:
        params = generation.params
        self.generation = generation
        self.index = index
        self.num_tokens = 0
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._cumulative_logprob = 0.0
        self._detokenizer = Detokenizer(
            generation.model.tokenizer, generation.prompt.token_ids, params.skip_special_tokens
        )
        self._stop_strings = StopStrings(params.stop or (), params.include_stop_str_in_output)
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
            if self.finish_reason:
                break
        if self.generation.params.logprobs is not None:
            self._scores += output.logprobs[: self.num_tokens - num_before]
        if reason is not None and not self.finish_reason:
            if reason == _core.FinishReason.ERROR:
                self.generation.error = output.error
            self.finish(reason.name.lower())

    def finish(self, reason: str) -> None:
        self._add_text(self._detokenizer.flush())
        if not self.finish_reason:
            self._text.append(self._stop_strings.flush())
            self.finish_reason = reason

    def take(self) -> CompletionOutput:
        """Everything since the last call: a stream's next piece, or the whole answer at once."""
        logprobs, cumulative = None, None
        if self.generation.params.logprobs is not None:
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
