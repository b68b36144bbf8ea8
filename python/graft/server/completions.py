"""POST /v1/completions."""

from graft.files import Json
from graft.generation import Choice
from graft.outputs import CompletionOutput, PositionLogprobs
from graft.server.exchange import Exchange
from graft.server.order import Order
from graft.server.protocol import CompletionRequest, each_prompt


class CompletionExchange(Exchange):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, order: Order[CompletionRequest]) -> None:
        super().__init__(order)
        self._request = request = order.request
        # The engine always generates. For a request that only scores, one token is made and hidden.
        self._prompt_only = request.echo and request.max_tokens == 0
        self._text_offsets: dict[Choice, int] = {}
        prompt_logprobs = request.prompt_logprobs
        if request.echo and prompt_logprobs is None:
            prompt_logprobs = request.logprobs
        self._prepare(
            each_prompt("prompt", request.prompt),
            add_special_tokens=request.add_special_tokens,
            max_tokens=1 if self._prompt_only else request.max_tokens,
            logprobs=request.logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=request.constraint(),
        )

    def _whole_choice(self, choice: Choice, output: CompletionOutput) -> Json:
        return self._piece(choice, output, is_first=True)

    def _chunks(self, choice: Choice, delta: CompletionOutput, is_first: bool) -> list[Json]:
        return [self._frame(self.chunk_object, [self._piece(choice, delta, is_first)])]

    def _piece(self, choice: Choice, output: CompletionOutput, is_first: bool) -> Json:
        generation = choice.generation
        if self._prompt_only:
            output = CompletionOutput(output.index, "", [], None, [], "length")
        text, token_ids = output.text, output.token_ids
        positions: list[PositionLogprobs | None] = list(output.logprobs or [])
        if self._request.echo and is_first:
            prompt = generation.prompt
            echoed = prompt.text or generation.model.tokenizer.decode(prompt.token_ids)
            text, token_ids = echoed + text, prompt.token_ids + token_ids
            positions = (generation.prompt_logprobs() or []) + positions
        logprobs = None
        if self._request.logprobs is not None:
            offset = self._text_offsets.get(choice, 0)
            logprobs = self._logprobs.for_completion(token_ids, positions, offset)
            self._text_offsets[choice] = offset + sum(map(len, logprobs["tokens"]))
        piece = self._choice_fields(choice, output) | {"text": text, "logprobs": logprobs}
        return piece | self._prompt_fields(generation) if is_first else piece
