"""Runs requests on an engine that nothing else is using."""

from collections.abc import Iterator, Sequence

from graft import _core
from graft.errors import EngineStoppedError
from graft.runtime.pooling import Pooling

_POLL_SECONDS = 0.2


def greedy_request(
    token_ids: Sequence[int], adapter: _core.Adapter | None, **sampling: object
) -> _core.Request:
    request = _core.Request()
    request.prompt_token_ids = list(token_ids)
    request.adapter = adapter
    for name, value in {"temperature": 0, "max_tokens": 1, **sampling}.items():
        setattr(request.sampling, name, value)
    return request


def run_to_end(
    engine: _core.Engine, requests: list[_core.Request]
) -> Iterator[tuple[int, list[_core.Output]]]:
    """Yields (request index, all of its outputs) as each request finishes."""
    indexes = {request_id: index for index, request_id in enumerate(engine.submit(requests))}
    pending: dict[int, list[_core.Output]] = {request_id: [] for request_id in indexes}
    while pending:
        for output in engine.poll(_POLL_SECONDS):
            pending[output.request_id].append(output)
            if output.finish_reason is not None:
                yield indexes[output.request_id], pending.pop(output.request_id)
        if failure := engine.failure():
            raise EngineStoppedError(failure)


def pool_to_end(pooling: Pooling) -> Iterator[int]:
    """Yields the index of each input as it finishes."""
    for index, outputs in run_to_end(pooling.model.engine, pooling.take_requests()):
        pooling.record(index, outputs[-1])
        yield index
