"""Decodes a request's messages and template fields into a Conversation."""

from graft.base.files import Json
from graft.chat.conversation import Conversation
from graft.errors import InvalidRequestError
from graft.server.args import ServerArgs
from graft.server.openai.protocol import ConversationFields


def decode_conversation(
    request: ConversationFields,
    args: ServerArgs,
    *,
    with_tools: bool = True,
    messages: list[Json] | None = None,
) -> Conversation:
    """`messages` stands in for the request's own."""
    if request.chat_template is not None and not args.trust_request_chat_template:
        raise InvalidRequestError(
            "chat_template is refused, since a template is a program. Leave it out, or start "
            "the server with --trust-request-chat-template.",
            "chat_template",
        )
    implied = _effort_variables(request.reasoning_effort) if request.reasoning_effort else {}
    defaults = args.default_chat_template_kwargs or {}
    return Conversation(
        (request.messages or []) if messages is None else messages,
        tools=request.tools if request.tools and with_tools else None,
        documents=request.documents,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        template=request.chat_template,
        template_variables=defaults | implied | request.chat_template_kwargs,
        content_format=args.chat_template_content_format,
    )


def thinking_switches(is_on: bool) -> Json:
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


def _effort_variables(effort: str) -> Json:
    """The effort under each name that templates have for it."""
    switches = thinking_switches(effort != "none")
    strength = "low" if effort == "none" else effort
    return switches | {"reasoning_effort": effort, "reasoning_strength": strength}
