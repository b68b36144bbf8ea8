"""Routes the engine's outputs to their choices and poolings."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from graft import _core
from graft.errors import InvalidRequestError
from graft.runtime.beam_runner import BeamRunner, is_beam_search
from graft.runtime.generation import Choice, Generation
from graft.runtime.mask_feeder import MaskFeeder
from graft.runtime.pooling import Pooling
from graft.runtime.replica_log import ReplicaLog

Listener = Callable[[Choice], None]


class Dispatcher:
    """Submits generations and routes their outputs.

    It must be the only caller of the engine's poll(), and is not thread-safe.
    """

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self.replica_log = ReplicaLog(engine)
        self._masks = MaskFeeder(engine)
        self._beams = BeamRunner(engine)
        self._open: dict[int, tuple[Choice, Listener]] = {}
        self._pooled: dict[int, tuple[Pooling, int]] = {}  # with the index of the input

    def submit(self, generations: Sequence[Generation], listener: Listener) -> list[int]:
        """Queues all choices or none. `listener` is called whenever a choice changes.

        Either all the generations are beam searches, or none is.
        """
        requests = [generation.take_request() for generation in generations]
        choices = [choice for generation in generations for choice in generation.choices]
        now = time.monotonic()
        with _naming_the_field():
            if any(map(is_beam_search, generations)):
                request_ids = self._beams.submit(generations, requests)
            else:
                request_ids = self._engine.submit(requests)
        for request_id, choice in zip(request_ids, choices, strict=True):
            self._open[request_id] = (choice, listener)
            choice.stats.queued_ts = now
            if choice.generation.rules:
                self._masks.add(request_id, choice.generation)
        return request_ids

    def submit_poolings(self, poolings: Sequence[Pooling]) -> list[int]:
        """Queues all inputs or none."""
        requests = [request for pooling in poolings for request in pooling.take_requests()]
        now = time.monotonic()
        with _naming_the_field():
            request_ids = self._engine.submit(requests)
        inputs = ((one, index) for one in poolings for index in range(len(one.prompts)))
        self._pooled.update(zip(request_ids, inputs, strict=True))
        for pooling in poolings:
            pooling.queued_ts = now
        return request_ids

    def poll(self, timeout_seconds: float = 0.0) -> None:
        self.replica_log.update()
        for output in self._beams.absorb(self._engine.poll(timeout_seconds)):
            request_id = output.request_id
            if pooled := self._pooled.pop(request_id, None):
                pooled[0].record(pooled[1], output)
            if request_id not in self._open:
                continue  # pooled, or produced before the engine saw the abort
            choice, listener = self._open[request_id]
            choice.extend(output)
            if choice.finish_reason:
                del self._open[request_id]
                self._masks.remove(request_id)
                if output.finish_reason is None:  # a stop string, which the engine cannot see
                    self._engine.abort(request_id)
            elif choice.generation.rules:
                self._masks.advance(request_id, output.token_ids)
            listener(choice)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Aborts the requests that are still open, without waiting for the engine."""
        for request_id in request_ids:
            if request_id in self._open:
                choice, listener = self._open.pop(request_id)
                self._masks.remove(request_id)
                self._beams.abort(request_id)
                self._engine.abort(request_id)
                choice.abort()
                listener(choice)
            elif pooled := self._pooled.pop(request_id, None):
                self._engine.abort(request_id)
                pooled[0].end("abort")

    def open_work(self) -> list[Choice | Pooling]:
        """Each has a `finish_reason` once it has ended."""
        poolings = dict.fromkeys(pooling for pooling, _ in self._pooled.values())
        return [*(choice for choice, _ in self._open.values()), *poolings]

    def abort_all(self) -> None:
        self.abort([*self._open, *self._pooled])


@contextlib.contextmanager
def _naming_the_field() -> Iterator[None]:
    """The engine starts the message of a refusal with the field at fault."""
    try:
        yield
    except InvalidRequestError:
        raise
    except _core.RequestError as error:
        field = re.split(r"\W", str(error), maxsplit=1)[0]
        raise InvalidRequestError(str(error), field) from error
