"""Restates a request to /v1/responses in the fields of a chat completion."""

from graft.base.files import Json
from graft.chat.transcript import ImagePart, Part, Transcript
from graft.errors import InvalidRequestError, brief
from graft.runtime.model import Model
from graft.server.itemized.protocol import function_tool
from graft.server.itemized.respond import Restated, new_transcript
from graft.server.responses import protocol
from graft.server.responses.history import History

_LOGPROBS = "message.output_text.logprobs"


def restate(request: protocol.ResponsesRequest, history: History, model: Model) -> Restated:
    if _LOGPROBS in request.include:
        raise InvalidRequestError(
            f"include asks for {_LOGPROBS}, which is not supported. Use /v1/chat/completions.",
            "include",
        )
    if not history.items:
        raise InvalidRequestError("input is empty. Send a string or a list of items.", "input")
    transcript = new_transcript(model, has_tools=bool(request.tools))
    transcript.add("system", [request.instructions or ""])
    for where, item in history.items.items():
        _add_item(transcript, item, where)
    is_continued = transcript.ends_with_answer and item.status != "completed"
    messages, urls = transcript.finish()
    chat = request.as_chat(
        messages=messages,
        continue_final_message=is_continued,
        add_generation_prompt=not is_continued,
        max_tokens=request.max_output_tokens,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=_response_format(request.text),
        reasoning_effort=request.reasoning.effort,
        include_reasoning=request.include_reasoning,
        **_tool_fields(request),
    )
    return chat, urls


def _add_item(transcript: Transcript, item: protocol.InputItem, where: str) -> None:
    match item:
        case protocol.MessageItem():
            role = "system" if item.role == "developer" else item.role
            transcript.add(role, _parts(item.content, f"{where}.content"))
        case protocol.ReasoningItem():
            transcript.add_reasoning("\n".join(part.text for part in item.content or item.summary))
        case protocol.CallItem():
            transcript.add_call(item.call_id, item.name, item.arguments)
        case protocol.CallOutputItem():
            transcript.add_result(item.call_id, _parts(item.output, f"{where}.output"))


def _parts(content: list[protocol.ContentPart], where: str) -> list[Part]:
    return [
        ImagePart(part.image_url, f"{where}.{index}") if part.type == "input_image" else part.text
        for index, part in enumerate(content)
    ]


def _response_format(text: protocol.TextConfig) -> Json:
    if isinstance(text.format, protocol.SchemaFormat):
        return {"type": "json_schema", "json_schema": {"schema": text.format.schema_}}
    return {"type": text.format.type}


def _tool_fields(request: protocol.ResponsesRequest) -> Json:
    tools, choice = request.tools, request.tool_choice
    chosen: str | Json
    if isinstance(choice, protocol.AllowedTools):
        allowed = {tool.name for tool in choice.tools}
        if unknown := allowed - {tool.name for tool in tools}:
            raise InvalidRequestError(
                f"tool_choice names {brief(min(unknown))}, which is not among the tools.",
                "tool_choice",
            )
        tools, chosen = [tool for tool in tools if tool.name in allowed], choice.mode
    elif isinstance(choice, protocol.NamedFunction):
        chosen = {"type": "function", "function": {"name": choice.name}}
    else:
        chosen = choice
    functions = [function_tool(t.name, t.description, t.parameters, t.strict) for t in tools]
    return {"tools": functions, "tool_choice": chosen}
