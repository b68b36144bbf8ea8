"""Makes the outputs of one request, according to its RequestOutputKind."""

import dataclasses
from collections.abc import AsyncIterator, Iterable

from graft.library.calls import request_output
from graft.runtime.async_engine import Job
from graft.runtime.generation import Choice, Generation
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from graft.types.sampling_params import RequestOutputKind


class OutputBuilder:
    """An output is never modified after it has been returned."""

    def __init__(self, request_id: str, generation: Generation, lora: AnyLoRA | None) -> None:
        self.generation = generation
        self._request_id = request_id
        self._lora = lora
        self._totals = [_empty(choice.index) for choice in generation.choices]
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    def take(self, changed: Iterable[Choice], *, finished: bool) -> RequestOutput | None:
        """Takes the choices' new tokens. None if the request asks for no output yet."""
        generation, kind = self.generation, self.generation.params.output_kind
        outputs = [choice.take() for choice in changed]
        is_new = self._prompt_logprobs is None
        if is_new:
            self._prompt_logprobs = generation.prompt_logprobs()
        if kind != RequestOutputKind.DELTA:
            for delta in outputs:
                self._totals[delta.index] = _joined(self._totals[delta.index], delta)
            outputs = self._totals
        if kind == RequestOutputKind.FINAL_ONLY and not finished:
            return None
        outputs = sorted(outputs, key=lambda output: output.index)
        output = request_output(
            self._request_id, generation, self._lora, outputs, finished=finished
        )
        if is_new or kind != RequestOutputKind.DELTA:
            output.prompt_logprobs = self._prompt_logprobs
        return output


async def stream_outputs(builder: OutputBuilder, job: Job) -> AsyncIterator[RequestOutput]:
    while not job.exhausted:
        changed = await job.changes()
        if output := builder.take(changed, finished=job.exhausted):
            yield output


def unstarted_output(
    request_id: str, num_choices: int, lora: AnyLoRA | None, reason: str
) -> RequestOutput:
    """For a request that ended before it reached the engine."""
    outputs = [dataclasses.replace(_empty(i), finish_reason=reason) for i in range(num_choices)]
    return RequestOutput(request_id, None, [], None, outputs, finished=True, lora_request=lora)


def _empty(index: int) -> CompletionOutput:
    return CompletionOutput(index, "", [], None, None)


def _joined(total: CompletionOutput, delta: CompletionOutput) -> CompletionOutput:
    return dataclasses.replace(
        delta,
        text=total.text + delta.text,
        token_ids=total.token_ids + delta.token_ids,
        logprobs=None if delta.logprobs is None else (total.logprobs or []) + delta.logprobs,
    )
