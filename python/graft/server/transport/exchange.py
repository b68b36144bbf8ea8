"""What the transport needs from an API in order to run a request and send its reply."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graft.base.files import Json
from graft.runtime.generation import Choice, Generation
from graft.runtime.pooling import Pooling
from graft.server.errors import ApiError
from graft.server.transport.json_pieces import encode


@dataclass(frozen=True)
class BinaryReply:
    headers: Mapping[str, str]
    body: Iterator[bytes]


class Exchange(abc.ABC):
    """One request and its reply. The constructor decodes the request, and raises if it is bad."""

    generations: Sequence[Generation] = ()  # to submit to the engine
    pooling: Pooling | None = None  # in their place
    # Whether its reply can say that a pause cut it short. If not, the client gets an error.
    reports_aborts = False

    @abc.abstractmethod
    def reply(self) -> Json:
        """Encodes the whole reply, once every generation has finished."""

    def reply_text(self) -> str:
        """The JSON of a reply that is small."""
        return encode(self.reply())

    def binary_reply(self) -> BinaryReply | None:
        """What to send in place of reply(), if the request does not want JSON."""
        return None

    def reply_size(self) -> float:
        """About how many tokens and logprobs reply() holds. Infinite if that is unknown."""
        sizes = (len(one.choices) * (1 + one.sampling.num_candidates) for one in self.generations)
        return sum(sizes) or math.inf


class StreamableExchange(Exchange):
    """An exchange that sends server-sent events in place of reply() if `streamed` is set."""

    streamed = False
    # Whether each event is named after its `type`. If not, the stream ends with [DONE].
    names_events: ClassVar[bool] = False

    @abc.abstractmethod
    def pending_size(self, choice: Choice) -> int:
        """Roughly how many of `choice`'s tokens and logprobs have not been sent yet."""

    @abc.abstractmethod
    def take_chunks(self, choice: Choice) -> Callable[[], list[Json]]:
        """Takes the choice's new output and returns a function that encodes it as events.

        That function may run on any thread.
        """

    @abc.abstractmethod
    def closing_chunks(self) -> list[Json]:
        """The events that follow the last choice's end."""

    def failure_chunks(self, error: ApiError) -> list[Json]:
        """The events that end the stream in their place, if it fails."""
        return [error.body()]

    def reply_size(self) -> float:
        return sum(self.pending_size(choice) for one in self.generations for choice in one.choices)
