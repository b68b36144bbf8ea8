"""Admission limits, metrics, traces and logging for open requests."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from graft.errors import brief
from graft.runtime.generation import Choice, Generation
from graft.runtime.pooling import Pooling
from graft.runtime.tracing import trace
from graft.server.args import ServerArgs
from graft.server.errors import ApiError
from graft.server.metrics import Metrics
from graft.server.transport.body import MAX_BODY_BYTES

logger = logging.getLogger(__name__)

MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
# This much of each body is always accepted, so that huge bodies cannot starve ordinary ones.
_FREE_BYTES = 2**16


class RequestTracker:
    """Counts the open requests, their sequences and their body bytes, for admission control.

    Use it only on the event loop. A request counts as one sequence until its generations are known.
    """

    def __init__(self, args: ServerArgs, metrics: Metrics) -> None:
        self.args = args
        self.metrics = metrics
        self.num_sequences = 0
        self.num_bytes = 0
        self._requests: set[OpenRequest] = set()

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @contextlib.contextmanager
    def admit(self) -> Iterator["OpenRequest"]:
        opened = OpenRequest(self)
        self._requests.add(opened)
        try:
            opened.hold_sequences(1)
            yield opened
        finally:
            self._requests.remove(opened)
            opened.close()

    def busy_adapters(self) -> tuple[set[str], set[str]]:
        """The adapters with a running request, and those with one awaiting its first token."""
        busy = [one for one in self._requests if one.adapter and not one.has_ended]
        running = {one.adapter for one in busy if one.has_started}
        return running, {one.adapter for one in busy if not one.has_started}


class OpenRequest:
    """One request, from its first byte until its reply is sent or its client disconnects."""

    def __init__(self, tracker: RequestTracker) -> None:
        self.adapter = ""  # empty for the base model
        self.has_started = False
        self._tracker = tracker
        self._arrival = time.monotonic()
        self._id = ""
        self._headers: Mapping[str, str] = {}
        self._num_sequences = 0
        self._num_bytes = 0
        self._generations: Sequence[Generation] = ()
        self._ends: Counter[str] = Counter()

    @property
    def has_ended(self) -> bool:
        return self._ends.total() == self._num_sequences

    def identify(self, request_id: str, model: str | None, headers: Mapping[str, str]) -> None:
        self._id, self._headers = request_id, headers
        if model and model not in self._tracker.args.served_model_names:
            self.adapter = model

    def hold_bytes(self, size: int) -> None:
        self._num_bytes += size
        self._tracker.num_bytes += size
        if self._num_bytes > _FREE_BYTES and self._tracker.num_bytes > MAX_HELD_BYTES:
            raise _overloaded(f"the bodies of open requests exceed {MAX_HELD_BYTES >> 20} MiB")

    def hold_sequences(self, count: int) -> None:
        """Sets this request's sequence count, or raises a 503 if that exceeds the limit.

        A lone request is always admitted, since a retry could never succeed otherwise.
        """
        tracker, limit = self._tracker, self._tracker.args.max_open_sequences
        others = tracker.num_sequences - self._num_sequences
        if others and others + count > limit:
            raise _overloaded(f"{others} sequences are open, and --max-open-sequences is {limit}")
        tracker.num_sequences, self._num_sequences = others + count, count

    def watch(self, generations: Sequence[Generation]) -> None:
        self.hold_sequences(max(1, sum(len(one.choices) for one in generations)))
        self._generations = generations
        for generation in generations:
            generation.observer = self._observe
            generation.replica = _replica_in(self._headers)
            trace(generation, self._id, self.adapter, self._headers)
        self._log_start(sum(len(one.prompt.token_ids) for one in generations), "choices")

    def watch_pooling(self, pooling: Pooling) -> None:
        self.hold_sequences(len(pooling.prompts))
        self.has_started = True
        pooling.observers.append(self._observe_pooling)
        pooling.replica = _replica_in(self._headers)
        trace(pooling, self._id, self.adapter, self._headers)
        self._log_start(pooling.num_prompt_tokens, "inputs")

    def close(self) -> None:
        self._tracker.num_sequences -= self._num_sequences
        self._tracker.num_bytes -= self._num_bytes
        if (self._generations or self.has_started) and self._tracker.args.enable_log_requests:
            logger.info(
                "Request %s: ended with %s after %.3f s, output tokens %d",
                brief(self._id),
                ", ".join(self._ends) or "abort",
                time.monotonic() - self._arrival,
                sum(choice.num_tokens for one in self._generations for choice in one.choices),
            )

    def _log_start(self, num_prompt_tokens: int, kind: str) -> None:
        if self._tracker.args.enable_log_requests:
            logger.info(
                "Request %s: model %s, prompt tokens %d, %s %d",
                brief(self._id),
                brief(self.adapter or self._tracker.args.served_model_names[0]),
                *(num_prompt_tokens, kind, self._num_sequences),
            )

    def _observe_pooling(self, pooling: Pooling) -> None:
        self._ends[str(pooling.finish_reason)] = self._num_sequences
        self._tracker.metrics.record_pooling(self.adapter, pooling, self._arrival)

    def _observe(self, choice: Choice, num_tokens: int, gap_seconds: float | None) -> None:
        metrics = self._tracker.metrics
        if num_tokens and gap_seconds is None:
            self.has_started = True
            metrics.record_start(self.adapter, choice, time.monotonic() - self._arrival)
        if num_tokens:
            metrics.record_tokens(self.adapter, num_tokens, gap_seconds)
        if choice.finish_reason:
            self._ends[choice.finish_reason] += 1
            metrics.record_end(self.adapter, choice, time.monotonic() - self._arrival)


def _replica_in(headers: Mapping[str, str]) -> int | None:
    """As in vLLM, a header that is not a number is ignored."""
    text = headers.get("x-data-parallel-rank", "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _overloaded(cause: str) -> ApiError:
    message = f"The server is overloaded: {cause}. Send the request again later."
    return ApiError(503, "ServiceUnavailableError", message)
