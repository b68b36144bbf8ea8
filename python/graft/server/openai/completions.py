"""POST /v1/completions."""

import itertools
from collections.abc import Iterable

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.generation import Choice, Delta, Generation
from graft.runtime.prompts import make_prompt
from graft.runtime.sampling import Sampling
from graft.server.openai.bound_request import MAX_SEQUENCES, BoundRequest
from graft.server.openai.exchange import GenerationExchange
from graft.server.openai.protocol import CompletionRequest, each_prompt
from graft.server.openai.sampling import decode_sampling
from graft.types.outputs import PositionLogprobs


class CompletionExchange(GenerationExchange):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, bound: BoundRequest[CompletionRequest]) -> None:
        super().__init__(bound)
        self._request = request = bound.request
        # The engine always generates, so a scoring-only request generates one token and hides it.
        self._prompt_only = request.echo and request.max_tokens == 0
        self._text_offsets: dict[Choice, int] = {}
        prompt_logprobs = request.prompt_logprobs
        if request.echo and prompt_logprobs is None:
            prompt_logprobs = request.logprobs
        model, sources = bound.target.model, each_prompt("prompt", request.prompt)
        max_tokens = 1 if self._prompt_only else request.max_tokens
        params = decode_sampling(
            request,
            model.defaults,
            max_tokens=max_tokens,
            logprobs=request.logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        if len(sources) * params.n > MAX_SEQUENCES:
            raise InvalidRequestError(
                f"n times the number of prompts must be at most {MAX_SEQUENCES}, not "
                f"{len(sources) * params.n}. Split the request.",
                "n",
            )
        truncation = request.truncation(model.max_model_len - max_tokens)
        options = bound.prompt_options(request.add_special_tokens, truncation, max_tokens)
        sampling = Sampling(model, params)
        prompts = (make_prompt(model, source, options) for source in sources)
        self._set_generations([Generation(sampling, one, request.priority) for one in prompts])

    def _whole_choice(self, choice: Choice, delta: Delta) -> Json:
        return self._piece(choice, delta, is_first=True)

    def _chunks(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        return [self._frame(self.chunk_object, [self._piece(choice, delta, is_first)])]

    def _piece(self, choice: Choice, delta: Delta, is_first: bool) -> Json:
        generation, prompt = choice.generation, choice.generation.prompt
        if self._prompt_only:
            delta = Delta("", [], None, "length")
        text, is_echoed = delta.text, self._request.echo and is_first
        if is_echoed:
            text = (prompt.text or generation.model.tokenizer.decode(prompt.token_ids)) + text
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = self._logprobs_of(choice, delta, is_echoed)
        piece = self._choice_fields(choice, delta) | {"text": text, "logprobs": logprobs}
        return piece | self._prompt_fields(generation) if is_first else piece

    def _logprobs_of(self, choice: Choice, delta: Delta, is_echoed: bool) -> Json:
        token_ids = delta.token_ids
        values: list[float | None] = list(delta.scores.logprobs() if delta.scores else ())
        positions: Iterable[PositionLogprobs | None] = delta.scores or ()
        if is_echoed and (echoed := choice.generation.prompt_scores()):
            token_ids = choice.generation.prompt.token_ids + token_ids
            values = [None, *echoed.logprobs(), *values]
            positions = itertools.chain([None], echoed, positions)
        offset = self._text_offsets.get(choice, 0)
        written = self._logprobs.for_completion(token_ids, values, positions, offset)
        self._text_offsets[choice] = offset + sum(map(len, written["tokens"]))
        return written
