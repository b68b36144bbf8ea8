"""The engine's exceptions, and those that only the Python side raises."""

import reprlib

from graft._core import (
    AdapterError,
    CheckpointError,
    EngineStoppedError,
    GraftError,
    OptionError,
    RequestError,
)

__all__ = [
    "NO_WEIGHT_UPDATES",
    "AdapterError",
    "CheckpointError",
    "EnginePausedError",
    "EngineStoppedError",
    "GatedError",
    "GraftError",
    "HubError",
    "InvalidRequestError",
    "NoSuchPathError",
    "OfflineError",
    "OptionError",
    "RequestError",
    "brief",
]

NO_WEIGHT_UPDATES = (
    "graft does not update a model's own weights. Train a LoRA and load each version as an "
    "adapter, as TRL does in server mode: see docs/guides/reinforcement-learning.md."
)


class EnginePausedError(GraftError):
    """The engine is paused or asleep. The request can be sent again once it runs."""


class HubError(GraftError):
    """A name is neither a folder nor a hub repository that can be fetched."""


class NoSuchPathError(HubError):
    """There is nothing of that name, here or on the hub."""


class GatedError(HubError):
    """The hub has the repository, and refuses it to this account."""


class OfflineError(HubError):
    """A file is not in the download cache, and the hub is switched off."""


class InvalidRequestError(RequestError, ValueError):
    """A request cannot be served as written. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def brief(value: object) -> str:
    """Quotes a user's value for a message: escaped, and short however large the value is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    shortener = reprlib.Repr()
    shortener.maxstring = 120
    shortener.maxlevel = 2
    return shortener.repr(value)
