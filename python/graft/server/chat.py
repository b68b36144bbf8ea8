"""POST /v1/chat/completions."""

from graft.files import Json
from graft.generation import Choice
from graft.outputs import CompletionOutput
from graft.server.context import Target
from graft.server.exchange import Exchange
from graft.server.protocol import ChatRequest
from graft.text.messages import content_text, normalize_message

_ROLE = "assistant"


class ChatExchange(Exchange):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, target: Target, request: ChatRequest, header_id: str | None) -> None:
        self._request = request
        super().__init__(target, request, header_id)
        text = target.model.chat_template.render(
            request.messages,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            tools=request.tools or None,
            documents=request.documents,
            variables=_template_variables(request),
        )
        limit = request.max_completion_tokens
        self._prepare(
            [text],
            add_special_tokens=request.add_special_tokens,
            max_tokens=request.max_tokens if limit is None else limit,
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        last = normalize_message(request.messages[-1], "the last message")
        is_echoed = request.echo and last["role"] == _ROLE
        self._echoed = content_text(last["content"]) if is_echoed else ""

    def reply(self) -> Json:
        return super().reply() | self._prompt_fields(self.generations[0])

    def _whole_choice(self, choice: Choice, output: CompletionOutput) -> Json:
        content = self._echoed + output.text
        message = {"role": _ROLE, "content": content, "refusal": None, "reasoning": None}
        return self._piece(choice, output) | {"message": message}

    def _chunks(self, choice: Choice, delta: CompletionOutput, is_first: bool) -> list[Json]:
        content = self._echoed + delta.text if is_first else delta.text
        piece = self._piece(choice, delta) | {"delta": {"content": content}}
        chunks = [self._frame(self.chunk_object, [piece])]
        if is_first:
            opening = {
                "index": piece["index"],
                "delta": {"role": _ROLE, "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            frame = self._frame(self.chunk_object, [opening])
            chunks.insert(0, frame | self._prompt_fields(choice.generation))
        return chunks

    def _piece(self, choice: Choice, output: CompletionOutput) -> Json:
        logprobs = None
        if output.logprobs is not None:
            logprobs = self._logprobs.for_chat(output.logprobs, self._request.top_logprobs)
        return self._choice_fields(choice, output) | {"logprobs": logprobs}


def _template_variables(request: ChatRequest) -> Json:
    effort = request.reasoning_effort
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return implied | request.chat_template_kwargs
