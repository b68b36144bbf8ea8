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
from graft.chat.reply_reader import ReplyReader
from graft.chat.tool_use import ToolChoice, plan_tool_use
from graft.parsers import ReplyParser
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
        self._turn = turn
        params = turn.params
        self._tool_use = plan_tool_use(turn.tool_choice, params.structured_outputs, model.tokenizer)
        if self._tool_use.constraint is not params.structured_outputs:
            params, sampling = copy.copy(params), None
            params.structured_outputs = self._tool_use.constraint
        self._reasoning = None if turn.reasoning == "inline" else model.reasoning
        self._readers: dict[Choice, ReplyReader] = {}

        self.prompt_text = turn.conversation.render(model)
        sampling = sampling or Sampling(model, params)
        prompt = make_prompt(model, self.prompt_text, turn.prompt_options, turn.images)
        formats = (self._reasoning, self._tool_use.format)
        markers = [marker for one in formats if one for marker in one.markers]
        self.generation = Generation(sampling, prompt, turn.priority, markers)

    def reader(self, choice: Choice) -> ReplyReader:
        """The reader of one choice's text. It is the same object at each call."""
        if choice not in self._readers:
            tool_choice, parser = self._turn.tool_choice, None
            if self._reasoning or self._tool_use.format:
                prompt = self.generation.prompt_ending if self._reasoning else ""
                tools = tool_choice.tools if tool_choice and self._tool_use.format else []
                parser = ReplyParser(self._reasoning, self._tool_use.format, prompt, tools)
            self._readers[choice] = ReplyReader(
                parser,
                with_reasoning=self._turn.reasoning == "separate",
                is_single_call=tool_choice is not None and not tool_choice.allows_parallel_calls,
            )
        return self._readers[choice]
