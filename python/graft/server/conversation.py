"""A request's messages as the text of a prompt."""

from graft.errors import InvalidRequestError
from graft.server.context import Target
from graft.server.protocol import Conversation


def render_conversation(target: Target, request: Conversation, *, with_tools: bool = True) -> str:
    template = target.model.chat_template
    if request.chat_template is not None:
        if not target.args.trust_request_chat_template:
            raise InvalidRequestError(
                "chat_template is refused, since a template is a program. Leave it out, or start "
                "the server with --trust-request-chat-template.",
                "chat_template",
            )
        template = template.overridden(request.chat_template)
    effort = request.reasoning_effort
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    defaults = target.args.default_chat_template_kwargs or {}
    return template.render(
        request.messages or [],
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=request.tools if request.tools and with_tools else None,
        documents=request.documents,
        variables=defaults | implied | request.chat_template_kwargs,
        content_format=target.args.chat_template_content_format,
        image_tokens=target.model.images.tokens,
    )
