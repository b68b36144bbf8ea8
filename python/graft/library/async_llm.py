"""Asynchronous generation and pooling, with vLLM's AsyncLLM interface."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import AsyncGenerator, Coroutine, Iterable, Mapping, Sized
from typing import Any, TypeVar

from graft.args.engine import EngineArgs
from graft.errors import EngineStoppedError, InvalidRequestError, brief
from graft.library import calls, pooling_calls
from graft.library.lora_registry import LoRARegistry
from graft.library.model_config import ModelConfig
from graft.library.output_stream import OutputBuilder, stream_outputs, unstarted_output
from graft.library.tokenizers import ModelTokenizer
from graft.library.weight_updates import NoWeightUpdates
from graft.runtime.activity import PauseMode
from graft.runtime.async_engine import AsyncEngine, is_small_request
from graft.runtime.generation import Generation
from graft.runtime.loading import load_model
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.sampling import Sampling
from graft.types.inputs import PromptType
from graft.types.lora_request import AnyLoRA, LoRARequest
from graft.types.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import RequestOutputKind, SamplingParams

_T = TypeVar("_T")


def random_uuid() -> str:
    """An id for a request."""
    return uuid.uuid4().hex


class AsyncLLM(NoWeightUpdates):
    """A model for asyncio programs.

    It can be constructed with no event loop running, and serves one loop at a time.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        self._model = load_model(engine_args)
        self._engine = AsyncEngine(self._model)
        self._loras = LoRARegistry(self._model.adapters)
        # A future for each open request id. Completing it aborts the request.
        self._aborts: dict[str, asyncio.Future[None]] = {}
        self._first_uses = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.model_config = ModelConfig.of(self._model)
        self.tokenizer = ModelTokenizer(self._model)

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> "AsyncLLM":
        """Loads the model. The other two arguments are vLLM's, and have no effect."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: AnyLoRA | None = None,
        *,
        priority: int = 0,
        trace_headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Closing the generator, or cancelling the task that waits on it, aborts the request."""
        await self.check_health()
        fields, params = calls.prompt_fields(prompt), calls.checked(sampling_params)
        with contextlib.ExitStack() as cleanup:
            abort = self._open(request_id, cleanup)
            leases = cleanup.enter_context(contextlib.ExitStack())
            preparing = self._prepare(fields, params, priority, lora_request, leases)
            generation = await _unless_aborted(preparing, abort, cleanup)
            if generation is None:
                cleanup.close()
                yield unstarted_output(request_id, params.n, lora_request, "abort")
                return
            calls.trace(generation, request_id, lora_request, trace_headers)
            streamed = params.output_kind != RequestOutputKind.FINAL_ONLY
            job = self._engine.submit([generation], leases.close, streamed=streamed)
            cleanup.callback(job.abort)
            abort.add_done_callback(lambda _: job.abort())
            builder = OutputBuilder(request_id, generation, lora_request)
            async for output in stream_outputs(builder, job):
                if output.finished:
                    cleanup.close()  # callers often stop iterating here and reuse the id
                    if generation.error is not None:
                        await self.check_health()
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: AnyLoRA | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one output. Cancelling the task that waits for it aborts the request."""
        await self.check_health()
        fields, params = calls.prompt_fields(prompt), pooling_calls.checked(pooling_params)

        async def prepare(leases: contextlib.ExitStack) -> Pooling:
            images = await self._model.images.of_data_async(*calls.image_arguments(fields))
            model = await self._with_adapter(lora_request, leases) if lora_request else self._model
            options = pooling_calls.input_options(model, params, tokenization_kwargs)

            def build() -> Pooling:
                inputs = {0: fields}
                return pooling_calls.to_pooling(
                    model, inputs, {0: images}, params, options, priority
                )

            size = _total_length([fields.get("prompt"), fields.get("prompt_token_ids")])
            return build() if is_small_request(size) else await asyncio.to_thread(build)

        with contextlib.ExitStack() as cleanup:
            abort = self._open(request_id, cleanup)
            leases = cleanup.enter_context(contextlib.ExitStack())
            output = pooling_calls.unstarted_output(request_id, "abort")
            if pooling := await _unless_aborted(prepare(leases), abort, cleanup):
                calls.trace(pooling, request_id, lora_request, trace_headers)
                await self._engine.pool(pooling, abort)
                if pooling.error is not None:
                    await self.check_health()
                output = pooling_calls.plain_output(request_id, pooling)
        yield output

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self._model.tasks

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Aborts requests, which end with finish_reason "abort". Unknown ids are ignored."""
        is_many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        for one in request_id if is_many else [request_id]:
            abort = self._aborts.get(str(one))
            if abort and not abort.done():
                abort.set_result(None)
        await asyncio.sleep(0)  # let the futures' callbacks run

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter ahead of its first use."""
        return await asyncio.to_thread(self._loras.add, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter in memory, beyond the budget, until it is removed or replaced."""
        return await asyncio.to_thread(self._loras.pin, lora_id)

    async def list_loras(self) -> set[int]:
        return await asyncio.to_thread(self._loras.ids_in_memory)

    def get_tokenizer(self) -> ModelTokenizer:
        return self.tokenizer

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def reset_prefix_cache(self) -> bool:
        await asyncio.to_thread(self._model.engine.reset_prefix_cache)
        return True

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Open requests are aborted, waited for, or kept until resume_generation()."""
        await self._engine.pausing.pause(mode, clear_cache=clear_cache)

    async def resume_generation(self) -> None:
        await self._engine.pausing.wake_up()

    async def is_paused(self) -> bool:
        return self._model.activity.is_paused

    async def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """Pauses, and from level 1 on frees the KV cache. Weights and adapters stay in memory."""
        await self._engine.pausing.sleep(level, mode)

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        return await self._engine.pausing.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return self._model.activity.is_paused

    async def check_health(self) -> None:
        if failure := self._model.engine.failure():
            raise EngineStoppedError(failure)

    @property
    def errored(self) -> bool:
        return bool(self._model.engine.failure())

    @property
    def is_running(self) -> bool:
        return not self.errored

    def shutdown(self) -> None:
        """Aborts every request and stops the engine's threads."""
        self._model.adapters.close()
        self._engine.close()

    def _open(self, request_id: object, cleanup: contextlib.ExitStack) -> "asyncio.Future[None]":
        key = str(request_id)
        if key in self._aborts and not self._aborts[key].done():
            raise InvalidRequestError(
                f"A request with the id {brief(key)} is still open. Give each its own.",
                "request_id",
            )
        abort = self._aborts[key] = asyncio.get_running_loop().create_future()

        def forget() -> None:
            if self._aborts.get(key) is abort:
                del self._aborts[key]

        cleanup.callback(forget)
        return abort

    async def _prepare(
        self,
        fields: Mapping[str, Any],
        params: SamplingParams,
        priority: int,
        lora: AnyLoRA | None,
        leases: contextlib.ExitStack,
    ) -> Generation:
        images = await self._model.images.of_data_async(*calls.image_arguments(fields))
        model = await self._with_adapter(lora, leases) if lora else self._model

        def build() -> Generation:
            prompt = calls.to_prompt(model, fields, images, params)
            return Generation(Sampling(model, params), prompt, priority)

        lists = [fields.get("prompt"), fields.get("prompt_token_ids"), params.bad_words]
        lists += [params.logit_bias, params.allowed_token_ids, params.stop_token_ids]
        is_small = is_small_request(_total_length(lists), params.n)
        generation = build() if is_small else await asyncio.to_thread(build)
        await generation.ready()
        return generation

    async def _with_adapter(self, lora: AnyLoRA, leases: contextlib.ExitStack) -> Model:
        # The store registers a name only after reading it. The lock makes concurrent first uses
        # share one read.
        async with self._first_uses.setdefault(lora.name, asyncio.Lock()):
            lease = leases.enter_context(self._loras.lease(lora))
            await asyncio.wrap_future(lease.ready)
        return self._model.with_adapter(lease)


async def _unless_aborted(
    work: Coroutine[Any, Any, _T], abort: "asyncio.Future[None]", cleanup: contextlib.ExitStack
) -> _T | None:
    task = asyncio.create_task(work)
    cleanup.callback(task.cancel)
    either: list[asyncio.Future[Any]] = [task, abort]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    return task.result() if task.done() else None


def _total_length(values: Iterable[object]) -> int:
    return sum(len(one) for one in values if isinstance(one, Sized))


AsyncLLMEngine = AsyncLLM
