"""Drives the engine from an event loop, with no thread per request."""

import asyncio
from collections.abc import Callable, Sequence

from graft.errors import EngineStoppedError
from graft.runtime.dispatcher import Dispatcher
from graft.runtime.generation import Choice, Generation
from graft.runtime.model import Model
from graft.runtime.pausing import Pausing
from graft.runtime.pooling import Pooling


def is_small_request(size: int, num_sequences: int = 1) -> bool:
    """Whether a request is prepared faster on the event loop than handed to a thread.

    `size` counts its bytes, characters or token ids. A hand-off is slow while the engine occupies
    every core.
    """
    return size <= 4096 and num_sequences <= 16


class Job:
    """A handle on generations submitted together. Its owner must call abort() when finished."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        generations: Sequence[Generation],
        on_end: Callable[[], None],
        *,
        streamed: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._streamed = streamed
        self._changed: dict[Choice, None] = {}  # an ordered set
        self._wake = asyncio.Event()
        self._request_ids = dispatcher.submit(generations, self._on_change)
        self._num_open = len(self._request_ids)

    @property
    def exhausted(self) -> bool:
        return self._num_open == 0 and not self._changed

    async def changes(self) -> list[Choice]:
        """Waits for choices that have ended or, if the job is streamed, have new tokens.

        Tokens accumulate in their choice between calls, so a slow reader gets fewer, longer deltas.
        """
        await self._wake.wait()
        self._wake.clear()
        changed, self._changed = list(self._changed), {}
        return changed

    def abort(self) -> None:
        self._dispatcher.abort(self._request_ids)

    def _on_change(self, choice: Choice) -> None:
        if choice.finish_reason:
            self._num_open -= 1
            if self._num_open == 0:
                self._on_end()
        elif not self._streamed:
            return
        self._changed[choice] = None
        self._wake.set()


class AsyncEngine:
    """Submits generations to the engine and polls its outputs from an event loop.

    It is bound to the loop that submits to it, for as long as that loop runs.
    """

    def __init__(self, model: Model) -> None:
        self._engine = model.engine
        self._dispatcher = Dispatcher(model.engine)
        self.replica_log = self._dispatcher.replica_log
        self.pausing = Pausing(model.activity, self._dispatcher)
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(
        self, generations: Sequence[Generation], on_end: Callable[[], None], *, streamed: bool
    ) -> Job:
        """`on_end` is called when every choice has finished, even if its output is still unread."""
        if failure := self._engine.failure():
            raise EngineStoppedError(failure)
        if generations:
            self.pausing.check_admits()
        self._attach(asyncio.get_running_loop())
        return Job(self._dispatcher, generations, on_end, streamed=streamed)

    async def pool(self, pooling: Pooling, abort: "asyncio.Future[None]") -> None:
        """Runs `pooling` to its end, or aborts it once `abort` is done or this is cancelled."""
        if failure := self._engine.failure():
            raise EngineStoppedError(failure)
        self.pausing.check_admits()
        loop = asyncio.get_running_loop()
        self._attach(loop)
        ended: asyncio.Future[None] = loop.create_future()
        pooling.observers.append(lambda _: ended.set_result(None))
        request_ids = self._dispatcher.submit_poolings([pooling])
        try:
            await asyncio.wait([ended, abort], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if pooling.num_unfinished:
                self._dispatcher.abort(request_ids)

    def close(self) -> None:
        """Ends every open job as aborted, and stops the engine."""
        self._detach()
        self._dispatcher.abort_all()
        self._engine.stop()

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is self._loop:
            return
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError(
                "This engine serves another event loop, which is still running. Send requests to "
                "that loop with asyncio.run_coroutine_threadsafe."
            )
        self._detach()
        self._loop = loop
        loop.add_reader(self._engine.output_fd, self._dispatcher.poll)

    def _detach(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._engine.output_fd)
        self._loop = None
