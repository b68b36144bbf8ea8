"""Requests that their caller drives step by step, with vLLM's LLMEngine interface."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graft.adapters.residency import Lease
from graft.args.engine import EngineArgs
from graft.errors import GraftError, InvalidRequestError, brief
from graft.library import calls, pooling_calls
from graft.library.interrupts import deferred_interrupts
from graft.library.model_config import ModelConfig
from graft.library.output_stream import OutputBuilder, unstarted_output
from graft.library.session import Session
from graft.library.tokenizers import ModelTokenizer
from graft.library.weight_updates import NoWeightUpdates
from graft.runtime.activity import PauseMode, check_pause
from graft.runtime.generation import Choice, Generation
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.sampling import Sampling
from graft.types.inputs import PromptType
from graft.types.lora_request import AnyLoRA, LoRARequest
from graft.types.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

_Output = RequestOutput | PoolingRequestOutput[PoolingOutput]


@dataclass
class _Request:
    id: str
    lora: AnyLoRA | None
    params: SamplingParams | PoolingParams
    prepare: Callable[[Model], Generation | Pooling]
    lease: Lease | None = None
    # One of these is set once it is submitted.
    builder: OutputBuilder | None = None
    pooling: Pooling | None = None
    engine_ids: list[int] = field(default_factory=list)

    def release(self) -> None:
        if self.lease:
            self.lease.release()


class LLMEngine(NoWeightUpdates):
    """The model runs on its own threads from add_request() on. step() collects what it has made."""

    def __init__(self, session: Session) -> None:
        self.model_config = ModelConfig.of(session.model)
        self.tokenizer = ModelTokenizer(session.model)
        self._session = session
        self._open: dict[str, _Request] = {}
        self._changed: dict[str, dict[Choice, None]] = {}

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        usage_context: object = None,
        stat_loggers: None = None,
        enable_multiprocessing: bool = False,
    ) -> "LLMEngine":
        """Loads the model. The other arguments are vLLM's, and have no effect."""
        return cls(Session(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: AnyLoRA | None = None,
        *,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Raises if the request is bad, unless it has to wait for room for its adapter."""
        self._session.check_health()
        fields = calls.prompt_fields(prompt)
        if isinstance(params, PoolingParams):
            params = pooling_calls.checked(params)
        else:
            params = calls.checked(params)
        images = self._session.model.images.of_data(*calls.image_arguments(fields))

        def prepare(model: Model) -> Generation | Pooling:
            if isinstance(params, PoolingParams):
                options = pooling_calls.input_options(model, params, tokenization_kwargs)
                inputs = {0: fields}
                return pooling_calls.to_pooling(
                    model, inputs, {0: images}, params, options, priority
                )
            tokenized = calls.to_prompt(model, fields, images, params)
            generation = Generation(Sampling(model, params), tokenized, priority)
            if arrival_time is not None:
                generation.arrival_time = arrival_time
                for choice in generation.choices:
                    choice.stats.arrival_time = arrival_time
            return generation

        def prepare_traced(model: Model) -> Generation | Pooling:
            work = prepare(model)
            calls.trace(work, request_id, lora_request, trace_headers)
            return work

        request = _Request(request_id, lora_request, params, prepare_traced)
        with self._session.lock:
            if request_id in self._open:
                raise InvalidRequestError(
                    f"A request with the id {brief(request_id)} is still open. Give each its own.",
                    "request_id",
                )
            waiting = self._session.waiting
            if (lora_request and waiting) or not self._start(request):
                waiting[request_id] = lambda: self._start_late(request)
                self._open[request_id] = request
        return request_id

    def step(self) -> list[_Output]:
        """Waits until some request has new output, unless none is open or the engine sleeps.

        An output may hold several new tokens, since the model does not wait for this call.
        """
        session = self._session
        session.check_health()
        with session.lock, deferred_interrupts() as allow_interrupt:
            session.poll(waits=False)
            while self._open and not self._changed and not session.model.activity.is_paused:
                allow_interrupt()
                session.poll()
            outputs = [self._take_output(self._open[one]) for one in list(self._changed)]
        return [output for output in outputs if output]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """The requests give no more output. Unknown ids are ignored."""
        with self._session.lock:
            for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
                if request := self._open.get(request_id):
                    self._session.dispatcher.abort(request.engine_ids)
                    self._forget(request)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self._session.model.tasks

    def get_tokenizer(self) -> ModelTokenizer:
        return self.tokenizer

    def reset_prefix_cache(self) -> bool:
        self._session.model.engine.reset_prefix_cache()
        return True

    def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """From level 1 on, frees the KV cache until wake_up(). Weights and adapters stay.

        `mode` applies to add_request()'s requests. A call of LLM in another thread is waited for.
        """
        check_pause(mode, level)
        session = self._session
        with session.lock:
            if mode == "abort":
                session.dispatcher.abort_all()
            elif mode == "wait" and not session.model.activity.is_paused:
                while session.dispatcher.open_work():
                    session.poll()
            session.model.activity.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        with self._session.lock:
            return self._session.model.activity.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._session.model.activity.is_paused

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter ahead of its first use."""
        return self._session.loras.add(lora_request, self._session.wait_for_room)

    def remove_lora(self, lora_id: int) -> bool:
        return self._session.loras.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter in memory, beyond the budget, until it is removed or replaced."""
        return self._session.loras.pin(lora_id, self._session.wait_for_room)

    def list_loras(self) -> set[int]:
        return self._session.loras.ids_in_memory()

    def _start(self, request: _Request) -> bool:
        """Submits the request, unless there is no room for its adapter."""
        model = self._session.model
        try:
            if request.lora:
                request.lease = request.lease or self._session.loras.lease(request.lora)
                if not request.lease.is_admitted:
                    return False
                model = model.with_adapter(request.lease)
            work = request.prepare(model)
            with deferred_interrupts():
                if isinstance(work, Pooling):
                    self._submit_pooling(request, work)
                else:
                    self._submit_generation(request, work)
                self._open[request.id] = request
        except BaseException:
            request.release()
            raise
        return True

    def _submit_generation(self, request: _Request, generation: Generation) -> None:
        def on_change(choice: Choice) -> None:
            if generation.finished:
                request.release()
            if (
                choice.finish_reason
                or generation.params.output_kind != RequestOutputKind.FINAL_ONLY
            ):
                self._changed.setdefault(request.id, {})[choice] = None

        request.engine_ids = self._session.dispatcher.submit([generation], on_change)
        request.builder = OutputBuilder(request.id, generation, request.lora)

    def _submit_pooling(self, request: _Request, pooling: Pooling) -> None:
        def on_end(_: Pooling) -> None:
            request.release()
            self._changed[request.id] = {}

        pooling.observers.append(on_end)
        request.engine_ids = self._session.dispatcher.submit_poolings([pooling])
        request.pooling = pooling

    def _start_late(self, request: _Request) -> bool:
        """As _start(), but a bad request is reported by the next step()."""
        try:
            return self._start(request)
        except GraftError as error:
            logger.error("Request %s failed: %s", brief(request.id), error)
            self._changed[request.id] = {}
            return True

    def _take_output(self, request: _Request) -> _Output | None:
        changed, builder = self._changed.pop(request.id), request.builder
        finished = builder is None or builder.generation.finished
        if finished:
            self._forget(request)
        if request.pooling:
            return pooling_calls.plain_output(request.id, request.pooling)
        if isinstance(request.params, PoolingParams):
            return pooling_calls.unstarted_output(request.id, "error")
        if builder is None:
            return unstarted_output(request.id, request.params.n, request.lora, "error")
        return builder.take(changed, finished=finished)

    def _forget(self, request: _Request) -> None:
        request.release()
        for table in (self._open, self._session.waiting, self._changed):
            table.pop(request.id, None)
