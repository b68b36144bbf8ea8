"""Restates a request to /v1/messages in the fields of a chat completion."""

import json

from graft.base.files import Json
from graft.chat.transcript import ImagePart, Part, Transcript
from graft.errors import InvalidRequestError
from graft.parsers.reasoning_formats import HARMONY
from graft.runtime.model import Model
from graft.server.anthropic import protocol
from graft.server.itemized.protocol import function_tool
from graft.server.itemized.respond import Restated, new_transcript
from graft.server.openai.conversation import thinking_switches

# Claude Code starts its system prompt with a block that is meant for Anthropic's server. It differs
# in each request, so it would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"


def restate(request: protocol.CountTokensRequest, model: Model) -> Restated:
    transcript = new_transcript(model, has_tools=bool(request.tools))
    system = (block.text for block in request.system)
    transcript.add("system", [text for text in system if not text.startswith(_BILLING_BLOCK)])
    for index, message in enumerate(request.messages):
        _add_message(transcript, message, f"messages.{index}")
    if not request.messages:
        raise InvalidRequestError("messages is empty. Send at least one.", "messages")
    is_prefilled = transcript.ends_with_answer
    messages, urls = transcript.finish()
    choice, form = request.tool_choice, request.output_config.format or request.output_format
    chat = request.as_chat(
        messages=messages,
        continue_final_message=is_prefilled,
        add_generation_prompt=not is_prefilled,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        tools=list(map(_tool, request.tools)),
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and {"type": "json_schema", "json_schema": {"schema": form.schema_}},
        **_reasoning_fields(request, model),
    )
    return chat, urls


def _add_message(transcript: Transcript, message: protocol.Message, where: str) -> None:
    parts: list[Part] = []
    for index, block in enumerate(message.content):
        place = f"{where}.content.{index}"
        match message.role, block:
            case "assistant", protocol.ThinkingBlock(thinking=text):
                transcript.add_reasoning(text)
            case "assistant", protocol.ToolUseBlock() as call:
                transcript.add_call(call.id, call.name, call.input)
            case "user", protocol.ToolResultBlock() as result:
                transcript.add_result(result.tool_use_id, _result_parts(result, place))
            case _, other if isinstance(other, protocol.ContentBlock):
                parts.append(_part(other, place))
            case _:
                raise InvalidRequestError(
                    f"{place}: a message with the role {message.role} cannot hold a block of type "
                    f"{block.type}. Check the role.",
                    "messages",
                )
    # Results must directly follow their calls, so the message's own content comes after them.
    if parts:
        transcript.add(message.role, parts)


def _result_parts(result: protocol.ToolResultBlock, where: str) -> list[Part]:
    parts = [_part(block, f"{where}.content.{i}") for i, block in enumerate(result.content)]
    return ["Error:", *parts] if result.is_error else parts


def _part(block: protocol.ContentBlock, where: str) -> Part:
    match block:
        case protocol.TextBlock():
            return block.text
        case protocol.ToolReferenceBlock():
            return block.tool_name
        case protocol.DocumentBlock():
            return "\n".join(filter(None, (block.title, block.context, block.source.data)))
    if isinstance(source := block.source, protocol.UrlSource):
        return ImagePart(source.url, where)
    return ImagePart(f"data:{source.media_type};base64,{source.data}", where)


def _tool(tool: protocol.Tool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of input: {examples}".lstrip()
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _tool_choice(choice: protocol.ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _reasoning_fields(request: protocol.CountTokensRequest, model: Model) -> Json:
    """Without `thinking`, the chat template decides whether the model reasons."""
    thinking, fields = request.thinking, {}
    effort: str | None = request.output_config.effort
    if thinking:
        is_on = thinking.type != "disabled"
        effort = effort if is_on else "none"
        fields["chat_template_kwargs"] = thinking_switches(is_on) | request.chat_template_kwargs
    if effort and model.reasoning is HARMONY:  # which has three levels, and always reasons
        effort = {"none": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    budget = thinking.budget_tokens if thinking and model.reasoning else None
    return fields | {"reasoning_effort": effort, "thinking_token_budget": budget}
