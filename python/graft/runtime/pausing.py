"""Pauses an engine that an event loop drives, and settles its open requests."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from graft.errors import EnginePausedError
from graft.runtime.activity import Activity, PauseMode, check_pause
from graft.runtime.dispatcher import Dispatcher
from graft.runtime.pooling import Pooling

_T = TypeVar("_T")
_DRAIN_POLL_SECONDS = 0.01


class Pausing:
    """Of calls that overlap, the later one wins.

    As in vLLM, new requests are refused after a pause that aborts or waits, and are queued after
    any other pause or sleep.
    """

    def __init__(self, activity: Activity, dispatcher: Dispatcher) -> None:
        self._activity = activity
        self._dispatcher = dispatcher
        self._in_order = ThreadPoolExecutor(1, "graft-pause")
        self._latest_call = object()
        self._refuses_requests = False

    def check_admits(self) -> None:
        if self._refuses_requests:
            raise EnginePausedError("Generation is paused. Send the request again once it resumes.")

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        check_pause(mode)
        self._refuses_requests = mode != "keep"
        if await self._settle_requests(mode):
            await self._run(lambda: self._activity.pause(clear_cache=clear_cache))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        check_pause(mode, level)
        if await self._settle_requests(mode):
            await self._run(lambda: self._activity.sleep(level))

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        self._latest_call, self._refuses_requests = object(), False
        return await self._run(lambda: self._activity.wake_up(tags))

    async def _settle_requests(self, mode: PauseMode) -> bool:
        """Returns False if another call has come meanwhile."""
        call = self._latest_call = object()
        work = self._dispatcher.open_work()
        if mode == "abort":
            for one in work:
                (one if isinstance(one, Pooling) else one.generation).is_cut_by_pause = True
            self._dispatcher.abort_all()
        elif mode == "wait" and work:
            await self._run(self._activity.wake_up)  # an earlier pause may have kept them
            while self._latest_call is call and not all(one.finish_reason for one in work):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return self._latest_call is call

    async def _run(self, change: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._in_order, change)
