"""The state that all routes share."""

import asyncio
from dataclasses import dataclass

from graft.adapters.mix import parse_mix
from graft.adapters.residency import Lease
from graft.adapters.store import UnknownAdapterError
from graft.errors import AdapterError, HubError, brief
from graft.runtime.async_engine import AsyncEngine
from graft.runtime.model import Model
from graft.server.args import ServerArgs
from graft.server.errors import ApiError


def unknown_model(name: str) -> ApiError:
    message = f"The model {brief(name)} does not exist. GET /v1/models lists those that do."
    return ApiError(404, "NotFoundError", message, "model")


@dataclass(frozen=True)
class Target:
    """The base model or adapter that a request's `model` field names."""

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
        """Leases the adapter or mix `name`. None for the base model, and a 404 if it is unknown."""
        if not name or name in self.args.served_model_names:
            return None
        adapters = self.model.adapters
        if lease := adapters.lease(name) or await asyncio.to_thread(adapters.discover, name):
            return lease
        if not (members := parse_mix(name)):
            raise unknown_model(name)
        try:
            return await asyncio.to_thread(adapters.lease_mix, members)
        except UnknownAdapterError as error:
            message = (
                f"The model {brief(name)} does not exist. Read as a mix such as 0.7*a+0.3*b, it "
                f"has the member {brief(error.args[0])}, which is not among the adapters that "
                "GET /v1/models lists."
            )
            raise ApiError(404, "NotFoundError", message, "model") from None

    def target(self, name: str, lease: Lease) -> Target:
        """The target for an adapter. `lease.ready` must be done."""
        try:
            return Target(name, self.model.with_adapter(lease), self.args)
        except AdapterError as error:
            raise ApiError(400, "BadRequestError", str(error), "model") from None
        except HubError as error:
            raise ApiError(500, "InternalServerError", str(error), "model") from None
