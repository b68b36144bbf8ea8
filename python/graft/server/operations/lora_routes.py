"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

import asyncio
import logging

from starlette.responses import PlainTextResponse, Response

from graft.errors import (
    AdapterError,
    HubError,
    InvalidRequestError,
    NoSuchPathError,
    OfflineError,
    OptionError,
    brief,
)
from graft.server.context import Context
from graft.server.errors import ApiError
from graft.server.transport.body import RequestBody
from graft.server.transport.routes import Routes

logger = logging.getLogger(__name__)

_NO_ROOM_WHILE_PAUSED = (
    "The adapters of paused requests fill the budget, so this load would wait forever. Resume "
    "first, or raise --max-cpu-loras or --lora-memory-bytes."
)


class UnloadRequest(RequestBody):
    lora_name: str = ""


class LoadRequest(UnloadRequest):
    lora_path: str = ""
    load_inplace: bool = False


def add_lora_routes(routes: Routes, context: Context) -> None:
    routes.post(
        "/v1/load_lora_adapter",
        "Load or replace an adapter",
        LoadRequest,
        lambda call: _load(context, call.fields),
    )
    routes.post(
        "/v1/unload_lora_adapter",
        "Unload an adapter",
        UnloadRequest,
        lambda call: _unload(context, call.fields),
    )


async def _load(context: Context, request: LoadRequest) -> Response:
    name, path = _required(request, "lora_name"), _required(request, "lora_path")
    if name in context.args.served_model_names:
        raise _invalid(f"{brief(name)} is the base model's name. Choose another.", "lora_name")
    adapters = context.model.adapters
    try:
        with await asyncio.to_thread(
            adapters.add, name, path, replace=request.load_inplace
        ) as lease:
            if context.model.activity.is_paused and not lease.is_admitted:
                raise ApiError(409, "ConflictError", _NO_ROOM_WHILE_PAUSED)
            await asyncio.wrap_future(lease.ready)
    except (InvalidRequestError, OptionError) as error:
        raise _invalid(str(error), "lora_name") from None
    except (NoSuchPathError, OfflineError) as error:
        raise ApiError(404, "NotFoundError", str(error), "lora_path") from None
    except AdapterError as error:
        raise _invalid(str(error), "lora_path") from None
    except HubError as error:
        raise ApiError(500, "InternalServerError", str(error), "lora_path") from None
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def _unload(context: Context, request: UnloadRequest) -> Response:
    name, adapters = _required(request, "lora_name"), context.model.adapters
    if not adapters.remove(name) and not await asyncio.to_thread(adapters.is_in_folder, name):
        message = f"The adapter {brief(name)} does not exist. GET /v1/models lists those that do."
        raise ApiError(404, "NotFoundError", message, "lora_name")
    logger.info("Adapter %s: unloaded", brief(name))
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _required(request: UnloadRequest, field: str) -> str:
    value: str = getattr(request, field)
    if not value:
        raise _invalid(f"{field} must be given, and not be empty.", field)
    return value


def _invalid(message: str, param: str) -> ApiError:
    return ApiError(400, "InvalidUserInput", message, param)
