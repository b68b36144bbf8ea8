"""Offline generation, with vLLM's calls."""

import dataclasses
import itertools
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from graft.dispatcher import Dispatcher
from graft.engine_args import EngineArgs
from graft.errors import EngineStoppedError, InvalidRequestError, brief
from graft.generation import Choice, Generation
from graft.inputs import Prompt, PromptType
from graft.lora import LoRARequest
from graft.model import load_model
from graft.outputs import RequestOutput
from graft.prompts import make_prompt
from graft.sampling_params import SamplingParams

if TYPE_CHECKING:
    from graft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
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
        given = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return self._run(list(map(self._prompt, given)), sampling_params, lora_request, use_tqdm)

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
        template = self._model.chat_template
        if chat_template is not None:
            template = template.overridden(chat_template)
        is_batch = len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        texts = [
            template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
            )
            for conversation in conversations
        ]
        prompts = [make_prompt(self._model, text, add_special_tokens=False) for text in texts]
        return self._run(prompts, sampling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> "Tokenizer":
        return self._model.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._model.defaults.values)

    def reset_prefix_cache(self) -> bool:
        self._model.engine.reset_prefix_cache()
        return True

    def _prompt(self, given: object) -> Prompt:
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
            self._model, source, add_special_tokens=True, cache_salt=fields.get("cache_salt")
        )

    def _run(
        self, prompts: list[Prompt], params: ParamsArgument, loras: LoRAArgument, use_tqdm: bool
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each_params: list[SamplingParams] = _one_per_prompt("sampling_params", params, len(prompts))
        each_lora: list[LoRARequest | None] = _one_per_prompt("lora_request", loras, len(prompts))
        with self._lock:
            adapters = {
                lora: None if lora is None else self._model.adapters.resolve(lora).handle
                for lora in dict.fromkeys(each_lora)
            }
            # replace() checks the fields again: they may have been assigned since construction.
            generations = [
                Generation(self._model, prompt, dataclasses.replace(one), adapters[lora])
                for prompt, one, lora in zip(prompts, each_params, each_lora, strict=True)
            ]
            self._run_to_end(generations, use_tqdm)
        return list(map(self._output, generations, each_lora))

    def _run_to_end(self, generations: list[Generation], use_tqdm: bool) -> None:
        from tqdm.auto import tqdm

        unfinished = set(generations)
        bar = tqdm(total=len(generations), desc="Processed prompts", disable=not use_tqdm)

        def on_change(choice: Choice) -> None:
            if choice.finish_reason and choice.generation.finished:
                unfinished.discard(choice.generation)
                bar.update()

        try:
            self._dispatcher.submit(generations, on_change)
            while unfinished:
                self._dispatcher.poll(_POLL_SECONDS)
                if failure := self._model.engine.failure():
                    raise EngineStoppedError(failure)
        finally:
            bar.close()  # first, so that it does not count what is aborted
            self._dispatcher.abort_all()

    def _output(self, generation: Generation, lora: LoRARequest | None) -> RequestOutput:
        request_id = str(next(self._request_counter))
        if generation.error is not None:
            logger.error("Request %s failed: %s", request_id, generation.error)
        return RequestOutput(
            request_id=request_id,
            prompt=generation.prompt.text,
            prompt_token_ids=generation.prompt.token_ids,
            prompt_logprobs=generation.prompt_logprobs(),
            outputs=[choice.take() for choice in generation.choices],
            finished=True,
            lora_request=lora,
            num_cached_tokens=generation.num_cached_tokens,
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
