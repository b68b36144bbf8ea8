"""POST /v1/chat/completions: runs the decoded turn, and encodes its reply."""

from graft.base.files import Json
from graft.chat.turn import ChatGeneration
from graft.runtime.generation import Choice, Delta
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.chat_decoder import decode_chat_turn
from graft.server.openai.chat_message import encode_delta, encode_message
from graft.server.openai.exchange import GenerationExchange
from graft.server.openai.protocol import ChatRequest
from graft.text.messages import content_text, normalize_message

_NULL_IN_MESSAGE = dict.fromkeys(("refusal", "annotations", "audio", "function_call"))


class ChatExchange(GenerationExchange):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, bound: BoundRequest[ChatRequest]) -> None:
        super().__init__(bound)
        self._request = request = bound.request
        args, turn = bound.target.args, decode_chat_turn(bound)
        self._chat = ChatGeneration(bound.target.model, turn)
        self._set_generations([self._chat.generation])

        tools = turn.tool_choice
        self._is_call_required = tools is not None and tools.is_required
        # As in OpenAI's API, a call of the function that the request named is an ordinary stop.
        self._reason_with_calls = "stop" if tools and tools.required_name else "tool_calls"
        last = normalize_message(request.messages[-1], "the last message")
        self._role = args.response_role if request.add_generation_prompt else last["role"]
        is_echoed = request.echo and last["role"] == self._role
        self._echoed = content_text(last["content"]) if is_echoed else ""

    def reply(self) -> Json:
        return super().reply() | self._chat_prompt_fields()

    def _whole_choice(self, choice: Choice, delta: Delta) -> Json:
        events = self._chat.reader(choice).read(delta.text, is_last=True)
        message = encode_message(events, self._chat.new_call_id)
        if self._echoed or self._is_call_required:
            message["content"] = self._echoed + (message["content"] or "")
        message = {"role": self._role} | message | _NULL_IN_MESSAGE
        return self._piece(choice, delta) | {"message": message}

    def _chunks(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        is_last = delta.finish_reason is not None
        events = self._chat.reader(choice).read(delta.text, is_last=is_last)
        fields = encode_delta(events, self._chat.new_call_id)
        if is_first and self._echoed:
            fields["content"] = self._echoed + fields.get("content", "")
        piece = self._piece(choice, delta) | {"delta": fields}
        has_output = fields or is_last or piece["logprobs"] or piece["token_ids"]
        chunks = [self._frame(self.chunk_object, [piece])] if has_output else []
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
        """A choice's common fields. Call only after its reader has read the delta's text."""
        piece = self._choice_fields(choice, delta) | {"logprobs": None}
        if delta.scores is not None:
            num_top = -1 if self._request.logprob_token_ids else self._request.top_logprobs
            piece["logprobs"] = self._logprobs.for_chat(delta.scores, num_top)
        if delta.finish_reason == "stop" and self._chat.reader(choice).has_calls:
            piece["finish_reason"] = self._reason_with_calls
        return piece

    def _chat_prompt_fields(self) -> Json:
        text = self._chat.prompt_text if self._request.return_prompt_text else None
        return self._prompt_fields(self.generations[0]) | {"prompt_text": text}
