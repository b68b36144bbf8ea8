"""Decodes a request to /v1/chat/completions into a ChatTurn."""

import dataclasses

from graft.chat.tool_use import ToolChoice
from graft.chat.turn import ChatTurn
from graft.parsers.detection import AUTO
from graft.server.args import ServerArgs
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.conversation import decode_conversation
from graft.server.openai.protocol import ChatRequest
from graft.server.openai.sampling import decode_sampling


def decode_chat_turn(bound: BoundRequest[ChatRequest]) -> ChatTurn:
    request, model, args = bound.request, bound.target.model, bound.target.args
    max_tokens = request.max_completion_tokens
    if max_tokens is None:
        max_tokens = request.max_tokens
    logprobs = request.top_logprobs if request.logprobs else None
    params = decode_sampling(request, model.defaults, max_tokens=max_tokens, logprobs=logprobs)
    constraint = params.structured_outputs
    is_response_format = constraint is not None and constraint.param == "response_format"
    hides_tools = request.tool_choice == "none" and args.exclude_tools_when_tool_choice_none
    truncation = request.truncation(model.max_model_len - (max_tokens or 1))
    return ChatTurn(
        decode_conversation(request, args, with_tools=not hides_tools),
        params,
        bound.prompt_options(request.add_special_tokens, truncation, max_tokens or 1),
        bound.images,
        request.priority,
        _tool_choice(request, args, constrains_only_answers=is_response_format),
        reasoning="separate" if request.include_reasoning else "hidden",
    )


def _tool_choice(
    request: ChatRequest, args: ServerArgs, *, constrains_only_answers: bool
) -> ToolChoice | None:
    choice = ToolChoice.of(request.tool_choice, request.tools, args.tool_call_parser)
    if choice is None:
        return None
    is_allowed = choice.is_required or args.enable_auto_tool_choice or choice.parser == AUTO
    return dataclasses.replace(
        choice,
        parser=choice.parser if is_allowed else None,
        allows_parallel_calls=request.parallel_tool_calls,
        constrains_only_answers=constrains_only_answers,
    )
