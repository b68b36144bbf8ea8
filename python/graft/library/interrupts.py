"""Ctrl-C at moments of our choosing."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl-C takes effect only when the function that this gives is called, or at the end.

    Otherwise it could strike after the engine has taken requests and before their ids are noted,
    and nobody could abort them.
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
