"""Whether the engine runs, is paused or sleeps, in vLLM's terms."""

import logging
from collections.abc import Iterable
from typing import Literal, get_args

from graft import _core
from graft.errors import EnginePausedError, InvalidRequestError, brief

logger = logging.getLogger(__name__)

# What becomes of open requests: they end at once, they run to their end, or they go on later.
PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Activity:
    """Its methods wait for the step in progress, and must be called one at a time."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self.is_paused = False  # also while it sleeps
        self._sleeping_tags: set[str] = set()

    @property
    def has_freed_cache(self) -> bool:
        return bool(self._sleeping_tags)

    def pause(self, *, clear_cache: bool) -> None:
        self._engine.pause()
        self.is_paused = True
        if clear_cache:
            self._engine.reset_prefix_cache()

    def sleep(self, level: int) -> None:
        """Level 0 only pauses. Levels 1 and 2 both free the cache, and keep the weights."""
        if level == 0:
            return self.pause(clear_cache=False)
        self._engine.sleep()
        self.is_paused, self._sleeping_tags = True, {"weights", "kv_cache"}
        info = self._engine.info
        logger.info(
            "Asleep: the KV cache of %.0f MiB is freed. The adapters and the %.0f MiB of weights "
            "stay in memory.",
            *(info.kv_cache_bytes / 2**20, info.weight_bytes / 2**20),
        )

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Returns whether it runs again, which takes no tags, or both weights and kv_cache."""
        woken = get_args(WakeTag) if tags is None else list(tags)
        for tag in woken:
            _check_choice("tags", tag, get_args(WakeTag))
        left = self._sleeping_tags.difference(woken)
        if not left:
            self._engine.resume()
        self.is_paused, self._sleeping_tags = bool(left), left
        return not left

    def require_running(self) -> None:
        """For callers that would otherwise wait for themselves."""
        if self.is_paused:
            raise EnginePausedError("The engine is asleep. Call wake_up() first.")


def check_pause(mode: object, level: object = 0) -> None:
    _check_choice("mode", mode, get_args(PauseMode))
    _check_choice("level", level, (0, 1, 2))


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise InvalidRequestError(f"{name} must be one of {listed}, not {brief(value)}.", name)
