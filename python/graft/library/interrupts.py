"""Defers Ctrl-C to safe points."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Defers Ctrl-C until the yielded function is called or the block ends.

    Otherwise it could arrive after the engine has accepted requests but before their ids are
    recorded, and those requests could not be aborted.
    """
    handler = signal.getsignal(signal.SIGINT)
    frames: list[FrameType | None] = []

    def deliver() -> None:
        if frames and callable(handler):
            frame, frames[:] = frames[-1], []
            handler(signal.SIGINT, frame)

    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield deliver
        return
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
    deliver()
