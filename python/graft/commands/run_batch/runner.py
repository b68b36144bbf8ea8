"""Runs a batch through the server's routes in-process, so its replies match the server's."""

import asyncio
import json
import uuid
from collections.abc import Callable, Sequence
from http import HTTPStatus

import httpx

from graft.base.files import Json
from graft.commands.run_batch.requests import BatchLine, checked_request
from graft.errors import EngineStoppedError, InvalidRequestError
from graft.server.app import create_app
from graft.server.context import Context
from graft.server.errors import as_api_error
from graft.server.metrics import Metrics

# Enough concurrent requests to keep the engine's batches full. Other lines wait unparsed.
_MAX_OPEN_LINES = 512
_RETRY_SECONDS = 0.5


async def run_lines(
    context: Context,
    metrics: Metrics,
    lines: Sequence[BatchLine],
    on_result: Callable[[BatchLine, Json], None],
) -> None:
    transport = httpx.ASGITransport(create_app(context, metrics), raise_app_exceptions=False)
    pending = iter(lines)

    async def work(client: httpx.AsyncClient) -> None:
        for line in pending:
            on_result(line, await _result(context, client, line))
            await asyncio.sleep(0)  # yield to the loop, since an invalid line never awaits

    async with httpx.AsyncClient(transport=transport, base_url="http://graft") as client:
        workers = [asyncio.create_task(work(client)) for _ in lines[:_MAX_OPEN_LINES]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)


async def _result(context: Context, client: httpx.AsyncClient, line: BatchLine) -> Json:
    custom_id = None
    try:
        fields = line.fields()
        custom_id = fields["custom_id"] if isinstance(fields.get("custom_id"), str | int) else None
        response = await _post(context, client, *checked_request(fields))
        status, body = response.status_code, response.json()
    except InvalidRequestError as error:
        failure = as_api_error(InvalidRequestError(f"Line {line.number}: {error}", error.param))
        status, body = failure.status, failure.body()
    is_good = status == HTTPStatus.OK
    tag = uuid.uuid4().hex
    return {
        "id": f"graft-{tag}",
        "custom_id": custom_id,
        "response": {
            "status_code": status,
            "request_id": f"graft-batch-{tag}",
            "body": body if is_good else None,
        },
        "error": None if is_good else body,
    }


async def _post(
    context: Context, client: httpx.AsyncClient, url: str, body: Json
) -> httpx.Response:
    """Retries on a full queue and raises on a dead engine, since neither is the line's fault."""
    headers = {"Content-Type": "application/json"}
    while True:
        response = await client.post(url, content=json.dumps(body), headers=headers)
        if failure := context.model.engine.failure():
            raise EngineStoppedError(failure)
        if response.status_code != HTTPStatus.SERVICE_UNAVAILABLE:
            return response
        await asyncio.sleep(_RETRY_SECONDS)
