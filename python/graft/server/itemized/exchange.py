"""Runs a restated request, and hands its reply's items to an API's encoder."""

import abc
import dataclasses
import time
from collections.abc import Callable, Iterable

from graft.base.files import Json
from graft.chat.items import ItemReader, ItemUpdate
from graft.chat.turn import ChatGeneration
from graft.runtime.generation import Choice, Delta
from graft.runtime.prompts import make_prompt
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.chat_decoder import decode_chat_turn
from graft.server.openai.protocol import ChatRequest
from graft.server.transport.exchange import Exchange, StreamableExchange
from graft.types.sampling_params import INT32_MAX

# While a long call is held back, a stream shows this often that it is alive.
HEARTBEAT_SECONDS = 5.0


class ItemizedExchange(StreamableExchange):
    names_events = True

    def __init__(self, bound: BoundRequest[ChatRequest]) -> None:
        turn = decode_chat_turn(bound)
        # Agents ask for more tokens than most contexts hold, so the limit is only a ceiling.
        options = dataclasses.replace(turn.prompt_options, num_output_tokens=1)
        turn = dataclasses.replace(turn, prompt_options=options)
        self._chat = ChatGeneration(bound.target.model, turn)
        self._generation = self._chat.generation
        self.generations = [self._generation]
        self.streamed = bound.request.stream
        (self._choice,) = self._generation.choices
        self._reader = ItemReader(self._chat.new_call_id)
        self._last_event_time: float | None = None

    def reply(self) -> Json:
        delta = self._choice.take_delta()
        self._read(delta)
        return self._whole(delta)

    def pending_size(self, choice: Choice) -> int:
        return choice.num_tokens if choice.finish_reason else choice.num_unread_tokens

    def take_chunks(self, choice: Choice) -> Callable[[], list[Json]]:
        delta = choice.take_delta()

        def write() -> list[Json]:
            now, previous = time.monotonic(), self._last_event_time
            events = self._opening() if previous is None else []
            events += [event for update in self._read(delta) for event in self._events(update)]
            if delta.finish_reason:
                events += self._closing(delta)
            if not events and previous is not None and now - previous >= HEARTBEAT_SECONDS:
                events = [self._heartbeat()]
            if events:
                self._last_event_time = now
            return events

        return write

    def closing_chunks(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def _whole(self, last: Delta) -> Json:
        """The reply, once every item has ended."""

    @abc.abstractmethod
    def _opening(self) -> list[Json]: ...

    @abc.abstractmethod
    def _events(self, update: ItemUpdate) -> Iterable[Json]: ...

    @abc.abstractmethod
    def _heartbeat(self) -> Json: ...

    @abc.abstractmethod
    def _closing(self, last: Delta) -> list[Json]: ...

    def _read(self, delta: Delta) -> list[ItemUpdate]:
        is_last = delta.finish_reason is not None
        events = self._chat.reader(self._choice).read(delta.text, is_last=is_last)
        updates = list(self._reader.read(events))
        if is_last:
            updates += self._reader.end_item(is_cut=delta.finish_reason == "length")
        return updates


class CountExchange(Exchange):
    """Counts the prompt's tokens, even if they exceed the context."""

    def __init__(self, bound: BoundRequest[ChatRequest], **reply_fields: str) -> None:
        turn, model = decode_chat_turn(bound), bound.target.model
        unlimited = dataclasses.replace(model, max_model_len=INT32_MAX)
        text = turn.conversation.render(model)
        prompt = make_prompt(unlimited, text, turn.prompt_options, turn.images)
        self._reply = {**reply_fields, "input_tokens": len(prompt.token_ids)}

    def reply(self) -> Json:
        return self._reply
