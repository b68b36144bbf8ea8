"""A chat turn: what an API asks for, and the generation that answers it.

An API decodes its request into a ChatTurn. It submits ChatGeneration.generation to the engine, and
encodes the events that ChatGeneration.reader gives for each choice's text.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graft import _core
from graft.chat.conversation import Conversation
from graft.chat.reply_format import choose_reply_format
from graft.chat.reply_reader import ReplyReader
from graft.chat.tool_use import ToolChoice
from graft.errors import InvalidRequestError, brief
from graft.parsers.reasoning_formats import HARMONY
from graft.runtime.generation import Choice, Generation
from graft.runtime.model import Model
from graft.runtime.prompts import PromptOptions, make_prompt
from graft.runtime.sampling import Sampling
from graft.types.sampling_params import SamplingParams


@dataclass(frozen=True)
class ChatTurn:
    conversation: Conversation
    params: SamplingParams
    prompt_options: PromptOptions
    images: Sequence[_core.Image] = ()  # those of the messages, in order
    priority: int = 0
    tool_choice: ToolChoice | None = None  # None: the reply is not searched for tool calls
    # Whether the model's reasoning stays in the content, gets events of its own, or is dropped.
    reasoning: Literal["inline", "separate", "hidden"] = "inline"


class ChatGeneration:
    """A turn that is ready to be submitted. The constructor raises InvalidRequestError."""

    def __init__(self, model: Model, turn: ChatTurn, sampling: Sampling | None = None) -> None:
        """`sampling` is turn.params prepared for `model`, if several turns are to share that."""
        model.require("generate")
        self._turn = turn
        params = turn.params
        self._format = reply = choose_reply_format(
            model,
            turn.tool_choice,
            params,
            splits_reasoning=turn.reasoning != "inline",
        )
        if reply.tool_use.constraint is not params.structured_outputs:
            params, sampling = copy.copy(params), None
            params.structured_outputs = reply.tool_use.constraint
        if sampling and sampling.rules and reply.reasoning:
            sampling = None
        self._readers: dict[Choice, ReplyReader] = {}

        if reply.reasoning is HARMONY:
            _check_effort((turn.conversation.template_variables or {}).get("reasoning_effort"))
        self.prompt_text = turn.conversation.render(model)
        sampling = sampling or Sampling(model, params, reply.reasoning)
        prompt = make_prompt(model, self.prompt_text, turn.prompt_options, turn.images)
        self.generation = Generation(sampling, prompt, turn.priority, reply.markers)

    def new_call_id(self, name: str, index: int) -> str:
        """An id for the reply's call number `index`, of the kind that the chat template needs."""
        earlier = sum(len(one.get("tool_calls") or ()) for one in self._turn.conversation.messages)
        return self._format.new_call_id(name, earlier + index)

    def reader(self, choice: Choice) -> ReplyReader:
        """The reader of one choice's text. It is the same object at each call."""
        if choice not in self._readers:
            tool_choice, generation = self._turn.tool_choice, self.generation
            parser = self._format.new_parser(
                lambda: generation.prompt_ending, lambda: choice.withheld_end_token
            )
            self._readers[choice] = ReplyReader(
                parser,
                with_reasoning=self._turn.reasoning == "separate",
                is_single_call=tool_choice is not None and not tool_choice.allows_parallel_calls,
            )
        return self._readers[choice]


def _check_effort(effort: object) -> None:
    """Harmony's template prints any word, but the model knows only three."""
    if effort not in (None, "low", "medium", "high"):
        raise InvalidRequestError(
            f"reasoning_effort must be low, medium or high for this model, not {brief(effort)}.",
            "reasoning_effort",
        )
