"""Streams the outputs of one AsyncLLM request, according to its RequestOutputKind."""

import dataclasses
from collections.abc import AsyncIterator

from graft.library.calls import request_output
from graft.runtime.async_engine import Job
from graft.runtime.generation import Generation
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import CompletionOutput, RequestOutput
from graft.types.sampling_params import RequestOutputKind


async def stream_outputs(
    request_id: str, generation: Generation, lora: AnyLoRA | None, job: Job
) -> AsyncIterator[RequestOutput]:
    """An output is never modified after it has been yielded."""
    kind = generation.params.output_kind
    totals = [_empty(choice.index) for choice in generation.choices]
    prompt_logprobs = None
    while not job.exhausted:
        deltas = [choice.take() for choice in await job.changes()]
        is_new = prompt_logprobs is None
        if is_new:
            prompt_logprobs = generation.prompt_logprobs()
        if kind != RequestOutputKind.DELTA:
            for delta in deltas:
                totals[delta.index] = _joined(totals[delta.index], delta)
        if kind != RequestOutputKind.FINAL_ONLY or job.exhausted:
            outputs = deltas if kind == RequestOutputKind.DELTA else totals
            outputs = sorted(outputs, key=lambda output: output.index)
            output = request_output(request_id, generation, lora, outputs, finished=job.exhausted)
            if is_new or kind != RequestOutputKind.DELTA:
                output.prompt_logprobs = prompt_logprobs
            yield output


def aborted_output(request_id: str, num_choices: int, lora: AnyLoRA | None) -> RequestOutput:
    """For a request that was aborted before it reached the engine."""
    outputs = [dataclasses.replace(_empty(i), finish_reason="abort") for i in range(num_choices)]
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
