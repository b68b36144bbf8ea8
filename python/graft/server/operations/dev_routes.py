"""The routes of VLLM_SERVER_DEV_MODE, with which a trainer inspects and pauses the server."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Literal, TypeVar

from pydantic import Field
from starlette.responses import Response

from graft.errors import OptionError
from graft.runtime.activity import PauseMode, WakeTag
from graft.server.context import Context
from graft.server.errors import ApiError
from graft.server.operations.server_info import describe_server
from graft.server.transport.body import RequestBody
from graft.server.transport.replies import JsonResponse
from graft.server.transport.routes import Routes

_T = TypeVar("_T")


class PauseQuery(RequestBody):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class SleepQuery(RequestBody):
    level: int = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class WakeQuery(RequestBody):
    tags: list[WakeTag] = Field([])


class InfoQuery(RequestBody):
    config_format: Literal["json", "text"] = "json"


class WorldQuery(RequestBody):
    include_dp: bool = True


def add_dev_routes(routes: Routes, context: Context) -> None:
    model = context.model

    async def reset_prefix_cache() -> Response:
        await asyncio.to_thread(model.engine.reset_prefix_cache)
        return JsonResponse({"success": True})

    async def server_info(query: InfoQuery) -> Response:
        info = describe_server(context)
        if query.config_format == "text":
            info["vllm_config"] = str(info["vllm_config"])
        return Response(json.dumps(info, default=str), media_type=JsonResponse.media_type)

    async def world_size(query: WorldQuery) -> Response:
        return JsonResponse({"world_size": model.world_size(with_replicas=query.include_dp)})

    routes.get("/reset_prefix_cache", "Forget cached prompts", reset_prefix_cache, "POST")
    routes.query("/server_info", "The options in force", InfoQuery, server_info)
    routes.query("/get_world_size", "The number of ranks", WorldQuery, world_size)
    _add_pause_routes(routes, context)


def _add_pause_routes(routes: Routes, context: Context) -> None:
    activity, pausing = context.model.activity, context.engine.pausing

    async def pause(query: PauseQuery) -> Response:
        await _changed(pausing.pause(query.mode, clear_cache=query.clear_cache))
        return JsonResponse({"status": "paused" if activity.is_paused else "resumed"})

    async def resume() -> Response:
        await _changed(pausing.wake_up())
        return JsonResponse({"status": "resumed"})

    async def sleep(query: SleepQuery) -> Response:
        await _changed(pausing.sleep(query.level, query.mode))
        freed = ["kv_cache"] if activity.has_freed_cache else []
        status = "sleeping" if activity.is_paused else "awake"
        return JsonResponse({"status": status, "level": query.level, "freed": freed})

    async def wake_up(query: WakeQuery) -> Response:
        tags = query.tags or None
        is_awake = await _changed(pausing.wake_up(tags))
        return JsonResponse({"status": "awake" if is_awake else "sleeping", "tags": tags})

    async def is_paused() -> Response:
        return JsonResponse({"is_paused": activity.is_paused})

    async def is_sleeping() -> Response:
        return JsonResponse({"is_sleeping": activity.is_paused})

    routes.query("/pause", "Stop generating", PauseQuery, pause, "POST")
    routes.get("/resume", "End a pause or a sleep", resume, "POST")
    routes.get("/is_paused", "Whether generation is stopped", is_paused)
    routes.query("/sleep", "Pause, and free the KV cache but no weights", SleepQuery, sleep, "POST")
    routes.query("/wake_up", "End a sleep", WakeQuery, wake_up, "POST")
    routes.get("/is_sleeping", "The same as /is_paused", is_sleeping)


async def _changed(change: Awaitable[_T]) -> _T:
    try:
        return await change
    except OptionError as error:  # the cache no longer fits
        raise ApiError(409, "ConflictError", str(error)) from None
