"""What every route needs."""

import asyncio
from dataclasses import dataclass

from graft.adapters.residency import Lease
from graft.errors import AdapterError, HubError, brief
from graft.runtime.async_engine import AsyncEngine
from graft.runtime.model import Model
from graft.server.args import ServerArgs
from graft.server.errors import ApiError


@dataclass(frozen=True)
class Target:
    """What a request's `model` stands for."""

    name: str  # for the reply
    model: Model
    args: ServerArgs


@dataclass(frozen=True)
class Context:
    model: Model
    engine: AsyncEngine
    args: ServerArgs

    def base(self) -> Target:
        return Target(self.args.served_model_names[0], self.model, self.args)

    async def lease(self, name: str | None) -> Lease | None:
        """None for the base model."""
        if not name or name in self.args.served_model_names:
            return None
        adapters = self.model.adapters
        if lease := adapters.lease(name) or await asyncio.to_thread(adapters.discover, name):
            return lease
        message = f"The model {brief(name)} does not exist. GET /v1/models lists those that do."
        raise ApiError(404, "NotFoundError", message, "model")

    def target(self, name: str, lease: Lease) -> Target:
        """For a lease that is ready."""
        try:
            return Target(name, self.model.with_adapter(lease), self.args)
        except AdapterError as error:
            raise ApiError(400, "BadRequestError", str(error), "model") from None
        except HubError as error:
            raise ApiError(500, "InternalServerError", str(error), "model") from None
