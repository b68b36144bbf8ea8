"""POST /v1/chat/completions."""

from graft.files import Json
from graft.generation import Choice, Delta
from graft.parsers import REQUIRED_FORMAT, TOOL_FORMATS, ReplyParser
from graft.server.chat_message import MessageWriter
from graft.server.conversation import render_conversation
from graft.server.exchange import Exchange
from graft.server.order import Order
from graft.server.protocol import ChatRequest
from graft.server.tool_choice import tool_use
from graft.text.messages import content_text, normalize_message

_NULL_IN_MESSAGE = dict.fromkeys(("refusal", "annotations", "audio", "function_call"))


class ChatExchange(Exchange):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, order: Order[ChatRequest]) -> None:
        super().__init__(order)
        target, request = order.target, order.request
        self._request = request
        args = target.args
        self._tool_use = tool_use(target, request)
        self._reasoning = target.model.reasoning
        self._writers: dict[Choice, MessageWriter] = {}
        hides_tools = request.tool_choice == "none" and args.exclude_tools_when_tool_choice_none
        self._prompt_text = render_conversation(target, request, with_tools=not hides_tools)
        formats = (self._reasoning, self._tool_use.format)
        limit = request.max_completion_tokens
        self._prepare(
            [self._prompt_text],
            add_special_tokens=request.add_special_tokens,
            max_tokens=request.max_tokens if limit is None else limit,
            markers=[marker for one in formats if one for marker in one.markers],
            logprobs=request.top_logprobs if request.logprobs else None,
            structured_outputs=self._tool_use.constraint,
        )
        last = normalize_message(request.messages[-1], "the last message")
        self._role = args.response_role if request.add_generation_prompt else last["role"]
        is_echoed = request.echo and last["role"] == self._role
        self._echoed = content_text(last["content"]) if is_echoed else ""

    def reply(self) -> Json:
        return super().reply() | self._chat_prompt_fields()

    def _whole_choice(self, choice: Choice, delta: Delta) -> Json:
        message = self._writer(choice).whole(delta.text)
        if self._echoed or self._tool_use.is_forced:
            message["content"] = self._echoed + (message["content"] or "")
        message = {"role": self._role} | message | _NULL_IN_MESSAGE
        return self._piece(choice, delta) | {"message": message}

    def _chunks(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        is_last = delta.finish_reason is not None
        fields = self._writer(choice).delta(delta.text, is_last=is_last)
        if is_first and self._echoed:
            fields["content"] = self._echoed + fields.get("content", "")
        piece = self._piece(choice, delta) | {"delta": fields}
        has_news = fields or is_last or piece["logprobs"] or piece["token_ids"]
        chunks = [self._frame(self.chunk_object, [piece])] if has_news else []
        if is_first:
            opening = {
                "index": piece["index"],
                "delta": {"role": self._role, "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            chunks.insert(0, self._frame(self.chunk_object, [opening]) | self._chat_prompt_fields())
        return chunks

    def _piece(self, choice: Choice, delta: Delta) -> Json:
        """Once the choice's writer has had the delta's text."""
        piece = self._choice_fields(choice, delta) | {"logprobs": None}
        if delta.scores is not None:
            num_top = -1 if self._request.logprob_token_ids else self._request.top_logprobs
            piece["logprobs"] = self._logprobs.for_chat(delta.scores, num_top)
        if delta.finish_reason == "stop" and self._writer(choice).has_calls:
            piece["finish_reason"] = self._tool_use.finish_reason
        return piece

    def _chat_prompt_fields(self) -> Json:
        text = self._prompt_text if self._request.return_prompt_text else None
        return self._prompt_fields(self.generations[0]) | {"prompt_text": text}

    def _writer(self, choice: Choice) -> MessageWriter:
        if choice not in self._writers:
            use, parser = self._tool_use, None
            if self._reasoning or use.format:
                prompt = choice.generation.prompt_ending if self._reasoning else ""
                parser = ReplyParser(self._reasoning, use.format, prompt, use.tools)
            # Forced calls get the family's ids too, since its template will read them back.
            family = TOOL_FORMATS.get(self._target.args.tool_call_parser or "", REQUIRED_FORMAT)
            self._writers[choice] = MessageWriter(
                parser,
                family.new_call_id,
                with_reasoning=self._request.include_reasoning,
                is_single_call=not self._request.parallel_tool_calls,
            )
        return self._writers[choice]
