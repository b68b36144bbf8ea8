"""The inputs of one pooling request, and their values.

A request may hold thousands of short inputs, so an input has entries in lists, and no object of its
own.
"""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graft import _core
from graft.runtime.model import Model
from graft.types.inputs import Prompt
from graft.types.outputs import ClassificationOutput
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import checked_integer

if TYPE_CHECKING:
    from graft.types.outputs import Values


def no_values() -> "Values":
    import numpy as np

    return np.empty(0, np.float32)


class Pooling:
    """Inputs that are submitted, and aborted, together. It ends when the last of them does."""

    def __init__(
        self,
        model: Model,
        task: str,
        prompts: Sequence[Prompt],
        params: PoolingParams,
        priority: int = 0,
    ) -> None:
        self.model = model
        self.task = task
        self.prompts = prompts
        self.num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self.arrival_time = time.time()
        self.queued_ts = 0.0  # this and `end_ts` are from time.monotonic()
        self.end_ts = [0.0] * len(prompts)
        self.outputs: list[_core.Output | None] = [None] * len(prompts)
        self.num_unfinished = len(prompts)
        self.finish_reason: str | None = None  # stop, abort or error
        self.error: str | None = None  # of the first input that failed
        self.is_cut_by_pause = False
        self.observers: list[Callable[[Pooling], None]] = []  # called when it ends
        self.replica: int | None = None  # the one that the client asks for
        self._labels = model.pooling.labels
        priority = checked_integer("priority", priority, -(2**63), 2**63 - 1)
        self._requests = self._engine_requests(params, priority)

    def take_requests(self) -> list[_core.Request]:
        """Returns the engine's requests, once. Keeping them would keep the adapter in memory."""
        requests, self._requests = self._requests, []
        handle = self.model.lease.adapter().handle if self.model.lease else None
        for request in requests:
            request.adapter, request.replica = handle, self.replica
        return requests

    def record(self, index: int, output: _core.Output) -> None:
        self.outputs[index], self.end_ts[index] = output, time.monotonic()
        if output.finish_reason == _core.FinishReason.ERROR and self.error is None:
            self.error = output.error
        self.num_unfinished -= 1
        if output.finish_reason == _core.FinishReason.ABORT:
            self.end("abort")
        elif self.num_unfinished == 0:
            self.end("stop" if self.error is None else "error")

    def end(self, reason: str) -> None:
        if self.finish_reason is None:
            self.finish_reason = reason
            observers, self.observers = self.observers, []
            for observer in observers:
                observer(self)

    @property
    def num_values(self) -> int:
        """The most that the inputs can give in all."""
        info = self.model.pooling
        widths = {"embed": info.embedding_size, "token_embed": info.token_embedding_size}
        num_rows = self.num_prompt_tokens if self.is_by_token else len(self.prompts)
        return num_rows * widths.get(self.task, len(self._labels))

    @property
    def is_by_token(self) -> bool:
        return self.task.startswith("token_")

    def values(self, index: int) -> "Values":
        """A vector, or [tokens, size] for a task by token. Empty if the input did not finish."""
        output = self.outputs[index]
        if output is None or not output.num_values_per_row:
            return no_values()
        values: Values = output.values
        return values.reshape(-1, output.num_values_per_row) if self.is_by_token else values

    def classification(self, index: int) -> ClassificationOutput:
        output = self.outputs[index]
        logits = output.label_logits if output else []
        label = self._labels[logits.index(max(logits))] if logits else ""
        return ClassificationOutput(self.values(index).tolist(), label or None)

    def _engine_requests(self, params: PoolingParams, priority: int) -> list[_core.Request]:
        task, requests = _core.Task[self.task.upper()], []
        for_engine = _core.PoolingParams()
        for_engine.dimensions, for_engine.use_activation = params.dimensions, params.use_activation
        if self.model.args.scheduling_policy != "priority":
            priority = 0
        for prompt in self.prompts:
            request = _core.Request()
            request.task, request.priority = task, priority
            request.prompt_token_ids = prompt.token_ids
            request.cache_salt = prompt.cache_salt
            for_engine.num_skipped_tokens = prompt.num_skipped_tokens
            request.pooling = for_engine
            if prompt.token_type_ids:
                request.token_type_ids = prompt.token_type_ids
            if prompt.images:
                request.images = list(prompt.images)
                request.image_token_id = prompt.image_token_id
            requests.append(request)
        return requests
