"""Offline generation, with vLLM's calls."""

import contextlib
import dataclasses
import itertools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from graft.classification import Classification
from graft.dispatcher import Dispatcher
from graft.engine_args import EngineArgs
from graft.errors import EngineStoppedError, InvalidRequestError, brief
from graft.generation import Choice, Generation
from graft.inputs import Prompt, PromptType
from graft.lora import LoRARequest
from graft.model import Model, load_model
from graft.outputs import ClassificationRequestOutput, RequestOutput
from graft.pooling_params import PoolingParams
from graft.prompts import make_prompt
from graft.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tqdm import tqdm

    from graft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_G = TypeVar("_G", bound=Generation)
Conversation = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None
LoRAArgument = LoRARequest | Sequence[LoRARequest | None] | None

# Python sees Ctrl-C only between two waits.
_POLL_SECONDS = 0.05


class LLM:
    """A model loaded into this process. The keyword arguments are the fields of EngineArgs."""

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:  # noqa: ANN401
        self._model = load_model(EngineArgs(model, **engine_args))
        self._dispatcher = Dispatcher(self._model.engine)
        self._request_counter = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRAArgument = None,
    ) -> list[RequestOutput]:
        """Runs all prompts together and returns their outputs in order.

        `sampling_params` and `lora_request` are one for all prompts, or a list with one for each.
        """
        return self._generate(_each(prompts), _prompt, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsArgument = None,
        use_tqdm: bool = True,
        lora_request: LoRAArgument = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As generate(), for one conversation or a list of them."""

        def render(model: Model, conversation: Conversation) -> Prompt:
            template = model.chat_template
            if chat_template is not None:
                template = template.overridden(chat_template)
            text = template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
            )
            return make_prompt(model, text, add_special_tokens=False)

        is_batch = len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        return self._generate(conversations, render, sampling_params, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRAArgument = None,
    ) -> list[ClassificationRequestOutput]:
        """Scores each prompt with the score head of its adapter."""
        given = _each(prompts)
        each_params = _one_per_prompt(
            "pooling_params", pooling_params or PoolingParams(), len(given)
        )

        def prepare(model: Model, index: int) -> Classification:
            prompt = _prompt(model, given[index], num_output_tokens=0)
            activated = each_params[index].use_activation is not False
            return Classification(model, prompt, use_activation=activated)

        each_lora = _one_per_prompt("lora_request", lora_request, len(given))
        return [
            ClassificationRequestOutput(
                request_id=self._next_id(one),
                outputs=one.output(),
                prompt_token_ids=one.prompt.token_ids,
                num_cached_tokens=one.num_cached_tokens,
                finished=True,
            )
            for one in self._run(prepare, each_lora, use_tqdm)
        ]

    def get_tokenizer(self) -> "Tokenizer":
        return self._model.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._model.defaults.values)

    def reset_prefix_cache(self) -> bool:
        self._model.engine.reset_prefix_cache()
        return True

    def _generate(
        self,
        given: Sequence[_T],
        to_prompt: Callable[[Model, _T], Prompt],
        params: ParamsArgument,
        loras: LoRAArgument,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each_params: list[SamplingParams] = _one_per_prompt("sampling_params", params, len(given))
        each_lora: list[LoRARequest | None] = _one_per_prompt("lora_request", loras, len(given))

        def prepare(model: Model, index: int) -> Generation:
            # replace() checks the fields again: they may have been assigned since construction.
            checked = dataclasses.replace(each_params[index])
            return Generation(model, to_prompt(model, given[index]), checked)

        return list(map(self._output, self._run(prepare, each_lora, use_tqdm), each_lora))

    def _run(
        self, prepare: Callable[[Model, int], _G], loras: list[LoRARequest | None], use_tqdm: bool
    ) -> list[_G]:
        """Runs every prompt: in one round, or in several if their adapters exceed the budget."""
        from tqdm.auto import tqdm

        pending = list(dict.fromkeys(loras))
        done: dict[int, _G] = {}
        bar = tqdm(total=len(loras), desc="Processed prompts", disable=not use_tqdm)
        with bar, self._lock:
            while pending:
                with contextlib.ExitStack() as leases:
                    models = self._lease_what_fits(pending, leases)
                    ready = {i: prepare(models[x], i) for i, x in enumerate(loras) if x in models}
                    self._run_to_end(list(ready.values()), bar)
                done |= ready
                del pending[: len(models)]
        return [done[index] for index in range(len(loras))]

    def _lease_what_fits(
        self, loras: list[LoRARequest | None], leases: contextlib.ExitStack
    ) -> dict[LoRARequest | None, Model]:
        models: dict[LoRARequest | None, Model] = {}
        for lora in loras:
            if lora is None:
                models[lora] = self._model
                continue
            lease = leases.enter_context(self._model.adapters.lease_requested(lora))
            if models and not lease.is_admitted:
                lease.release()
                break
            models[lora] = self._model.with_adapter(lease)
        return models

    def _run_to_end(self, generations: list[Generation], bar: "tqdm[Any]") -> None:
        unfinished = set(generations)

        def on_change(choice: Choice) -> None:
            if choice.finish_reason and choice.generation.finished:
                unfinished.discard(choice.generation)
                bar.update(choice.finish_reason != "abort")

        try:
            self._dispatcher.submit(generations, on_change)
            while unfinished:
                self._dispatcher.poll(_POLL_SECONDS)
                if failure := self._model.engine.failure():
                    raise EngineStoppedError(failure)
        finally:
            self._dispatcher.abort_all()

    def _next_id(self, generation: Generation) -> str:
        request_id = str(next(self._request_counter))
        if generation.error is not None:
            logger.error("Request %s failed: %s", request_id, generation.error)
        return request_id

    def _output(self, generation: Generation, lora: LoRARequest | None) -> RequestOutput:
        return RequestOutput(
            request_id=self._next_id(generation),
            prompt=generation.prompt.text,
            prompt_token_ids=generation.prompt.token_ids,
            prompt_logprobs=generation.prompt_logprobs(),
            outputs=[choice.take() for choice in generation.choices],
            finished=True,
            lora_request=lora,
            num_cached_tokens=generation.num_cached_tokens,
        )


def _each(prompts: PromptType | Sequence[PromptType]) -> list[PromptType]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)


def _prompt(model: Model, given: object, num_output_tokens: int = 1) -> Prompt:
    fields = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
        raise InvalidRequestError(
            "A prompt is a string, {'prompt': text} or {'prompt_token_ids': ids}, not "
            f"{brief(given)}.",
            "prompt",
        )
    for key in fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        if fields[key] is not None:
            raise InvalidRequestError(f"{key} is not supported in a prompt.", key)
    ids = fields.get("prompt_token_ids")
    source: Any = fields.get("prompt") if ids is None else ids
    return make_prompt(
        model,
        source,
        add_special_tokens=True,
        cache_salt=fields.get("cache_salt"),
        num_output_tokens=num_output_tokens,
    )


def _one_per_prompt(name: str, given: _T | Sequence[_T], num_prompts: int) -> list[_T]:
    if not isinstance(given, Sequence):
        return [given] * num_prompts
    if len(given) != num_prompts:
        raise InvalidRequestError(
            f"{name} has {len(given)} items for {num_prompts} prompts. Give one for all, or one "
            "for each.",
            name,
        )
    return list(given)
