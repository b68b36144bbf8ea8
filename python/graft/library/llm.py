"""Offline generation and pooling, with vLLM's LLM interface."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graft.args.engine import EngineArgs
from graft.base.files import Json
from graft.chat.conversation import Conversation
from graft.chat.reply_format import check_tool_parser
from graft.chat.tool_use import ToolChoice
from graft.chat.turn import ChatGeneration, ChatTurn
from graft.errors import InvalidRequestError, brief
from graft.library import calls
from graft.library.calls import LoRAArgument, one_per_prompt
from graft.library.interrupts import deferred_interrupts
from graft.library.llm_engine import LLMEngine
from graft.library.pooling_methods import PoolingMethods
from graft.library.progress import Progress, UseTqdm
from graft.library.session import Session
from graft.library.tokenizers import ModelTokenizer, is_batch
from graft.library.weight_updates import NoWeightUpdates
from graft.parsers import Reply
from graft.runtime.activity import PauseMode
from graft.runtime.generation import Choice, Generation
from graft.runtime.model import Model
from graft.runtime.sampling import Sampling
from graft.types.beam_search import BeamSearchOutput, BeamSearchParams
from graft.types.inputs import Prompt, PromptType
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import RequestOutput
from graft.types.sampling_params import INT32_MAX, SamplingParams, checked_integer

Messages = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM(PoolingMethods, NoWeightUpdates):
    """A model loaded into this process. The keyword arguments are the fields of EngineArgs."""

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:  # noqa: ANN401
        self._session = Session(EngineArgs(model, **engine_args))
        self._model = self._session.model
        self.llm_engine = LLMEngine(self._session)
        self.model_config = self.llm_engine.model_config
        self.supported_tasks = self._model.tasks

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRAArgument = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Runs all prompts together and returns their outputs in order.

        `sampling_params`, `lora_request` and `priority` each take one value for all prompts, or a
        list with one value per prompt.
        """
        given = calls.each_prompt(prompts)
        priorities: list[int] = one_per_prompt("priority", priority or 0, len(given))

        def prepare(sampling: Sampling, index: int) -> Generation:
            prompt = _prompt(sampling.model, given[index], sampling.params)
            return Generation(sampling, prompt, priorities[index])

        return self._generate(prepare, len(given), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ParamsArgument = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRAArgument = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        parse_reply: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        tool_call_parser: str | None = None,
    ) -> list[RequestOutput]:
        """As generate(), for one conversation or a list of them.

        With `parse_reply`, each output's `reply` has its reasoning, content and tool calls, as the
        server gives them. `tool_choice` and `tool_call_parser`, also as in the server, imply it.
        """
        each: Any = messages if is_batch(messages) else [messages]
        parses = parse_reply or tool_choice is not None or tool_call_parser is not None
        choice = self._tool_choice(tool_choice, tools, tool_call_parser) if parses else None
        chats: dict[int, ChatGeneration] = {}

        def prepare(sampling: Sampling, index: int) -> Generation:
            model, params = sampling.model, sampling.params
            conversation = Conversation(
                each[index],
                tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template=chat_template,
                template_variables=chat_template_kwargs,
                content_format=chat_template_content_format,
            )
            turn = ChatTurn(
                conversation,
                params,
                calls.prompt_options(model, params, add_special_tokens=False),
                model.images.of_messages(each[index], mm_processor_kwargs),
                tool_choice=choice,
                reasoning="separate" if parses else "inline",
            )
            chats[index] = ChatGeneration(model, turn, sampling)
            return chats[index].generation

        outputs = self._generate(prepare, len(each), sampling_params, lora_request, use_tqdm)
        for index, chat in chats.items() if parses else ():
            for one, sample in zip(chat.generation.choices, outputs[index].outputs, strict=True):
                sample.reply = Reply.of(chat.reader(one).read(sample.text, is_last=True))
        return outputs

    def beam_search(
        self,
        prompts: Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRAArgument = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Finds each prompt's best sequences, searching for `concurrency_limit` prompts at once."""
        if not isinstance(params, BeamSearchParams):
            raise InvalidRequestError(
                f"params must be a BeamSearchParams, not {brief(params)}.", "params"
            )
        given, sampling = calls.each_prompt(prompts), params.as_sampling(self._model.max_logprobs)
        loras: list[AnyLoRA | None] = one_per_prompt("lora_request", lora_request, len(given))
        priorities: list[int] = one_per_prompt("priority", priority or 0, len(given))
        limit = INT32_MAX if concurrency_limit is None else concurrency_limit
        limit = checked_integer("concurrency_limit", limit, 1, INT32_MAX)

        def prepare(start: int, model: Model, index: int) -> Generation:
            prompt = _prompt(model, given[start + index], sampling)
            return Generation(Sampling(model, sampling), prompt, priorities[start + index])

        done = []
        for start in range(0, len(given), limit):
            some = loras[start : start + limit]
            done += self._run(functools.partial(prepare, start), some, use_tqdm)
        return [
            calls.beam_search_output(request_id, generation, prompt, lora, params)
            for (request_id, generation), prompt, lora in zip(done, given, loras, strict=True)
        ]

    def get_tokenizer(self) -> ModelTokenizer:
        return self.llm_engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._model.defaults.values)

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """From level 1 on, frees the KV cache until wake_up(). Weights and adapters stay.

        It waits for any call that another thread is in, whatever the mode.
        """
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        return self.llm_engine.wake_up(tags)

    def get_world_size(self, include_dp: bool = True) -> int:
        return self._model.world_size(with_replicas=include_dp)

    def _generate(
        self,
        prepare: Callable[[Sampling, int], Generation],
        count: int,
        params: ParamsArgument,
        loras: LoRAArgument,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        """Runs `count` prompts. Those with the same adapter and parameters share a Sampling."""
        if params is None:
            params = self.get_default_sampling_params()
        each_params: list[SamplingParams] = one_per_prompt("sampling_params", params, count)
        each_lora: list[AnyLoRA | None] = one_per_prompt("lora_request", loras, count)
        samplings: dict[tuple[int, int], Sampling] = {}

        def prepare_for(model: Model, index: int) -> Generation:
            key = id(model), id(each_params[index])
            if key not in samplings:
                samplings[key] = Sampling(model, calls.checked(each_params[index]))
            return prepare(samplings[key], index)

        done = self._run(prepare_for, each_lora, use_tqdm)
        return [_output(*one, lora) for one, lora in zip(done, each_lora, strict=True)]

    def _run(
        self,
        prepare: Callable[[Model, int], Generation],
        loras: list[AnyLoRA | None],
        use_tqdm: UseTqdm,
    ) -> list[tuple[str, Generation]]:
        """Returns each prompt's request id and generation."""
        ids = self._session.request_ids(len(loras))
        done: dict[int, Generation] = {}

        def run_round(models: Mapping[AnyLoRA | None, Model]) -> None:
            ready = {i: prepare(models[x], i) for i, x in enumerate(loras) if x in models}
            for index, generation in ready.items():
                calls.trace(generation, ids[index], loras[index])
            self._run_to_end(list(ready.values()), progress)
            done.update(ready)

        with contextlib.closing(Progress(use_tqdm, len(loras))) as progress:
            self._session.run_in_rounds(loras, run_round)
        return [(request_id, done[index]) for index, request_id in enumerate(ids)]

    def _run_to_end(self, generations: list[Generation], progress: Progress) -> None:
        unfinished = set(generations)

        def on_change(choice: Choice) -> None:
            if choice.finish_reason and choice.generation.finished:
                unfinished.discard(choice.generation)
                if choice.finish_reason != "abort":
                    progress.add(choice.generation)

        with deferred_interrupts() as allow_interrupt:
            request_ids = self._session.dispatcher.submit(generations, on_change)
            try:
                while unfinished:
                    allow_interrupt()
                    self._session.poll()
            finally:
                self._session.dispatcher.abort(request_ids)

    def _tool_choice(
        self,
        given: str | Json | None,
        tools: Sequence[Mapping[str, Any]] | None,
        parser: str | None,
    ) -> ToolChoice | None:
        check_tool_parser(self._model, parser)
        return ToolChoice.of(given, [dict(tool) for tool in tools or ()], parser)


def _output(request_id: str, generation: Generation, lora: AnyLoRA | None) -> RequestOutput:
    samples = [choice.take() for choice in generation.choices]
    output = calls.request_output(request_id, generation, lora, samples)
    output.prompt_logprobs = generation.prompt_logprobs()
    return output


def _prompt(model: Model, given: object, params: SamplingParams) -> Prompt:
    fields = calls.prompt_fields(given)
    images = model.images.of_data(*calls.image_arguments(fields))
    return calls.to_prompt(model, fields, images, params)
