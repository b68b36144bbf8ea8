"""What every route needs."""

from dataclasses import dataclass

from graft import _core
from graft.async_engine import AsyncEngine
from graft.errors import brief
from graft.model import Model
from graft.server.args import ServerArgs
from graft.server.errors import ApiError


@dataclass(frozen=True)
class Context:
    model: Model
    engine: AsyncEngine
    args: ServerArgs

    def select(self, name: str | None) -> tuple[str, _core.Adapter | None]:
        """The name for the reply, and the adapter, that a request's `model` stands for."""
        if not name or name in self.args.served_model_names:
            return self.args.served_model_names[0], None
        if adapter := self.model.adapters.get(name):
            return name, adapter.handle
        message = f"The model {brief(name)} does not exist. GET /v1/models lists those that do."
        raise ApiError(404, "NotFoundError", message, "model")
