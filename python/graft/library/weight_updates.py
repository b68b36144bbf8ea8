"""vLLM's calls that write to a model's own weights, each refused by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from graft.errors import NO_WEIGHT_UPDATES, InvalidRequestError


def refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: object, **_keywords: object) -> NoReturn:
        raise InvalidRequestError(f"{name} is not supported: {NO_WEIGHT_UPDATES}")

    return refuse


class NoWeightUpdates:
    init_weight_transfer_engine = refused("init_weight_transfer_engine")
    start_weight_update = refused("start_weight_update")
    update_weights = refused("update_weights")
    finish_weight_update = refused("finish_weight_update")
    collective_rpc = refused("collective_rpc")
    apply_model = refused("apply_model")

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            """A trainer in the same process reaches the weights through model_executor."""
            cause = f": {NO_WEIGHT_UPDATES}" if name == "model_executor" else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{cause}")
