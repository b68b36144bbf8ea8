"""Decides which adapters are in memory, and queues requests when not all adapters fit.

A slot is busy while it is leased or being read, and idle while it is only cached. Slots are
admitted in order of arrival while the busy ones fit in the budget. Idle slots use the rest of the
budget and are evicted in LRU order.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from graft.adapters.loader import LoadedAdapter
from graft.errors import EngineStoppedError

# More than one reader thread, so that a download does not block adapters that are on disk.
_NUM_READERS = 4


@dataclass(frozen=True)
class Budget:
    max_bytes: int
    max_adapters: float = math.inf
    # For a GPU, where the budget cannot be exceeded even briefly.
    evicts_before_reading: bool = False

    def holds(self, num_adapters: int, size_bytes: int) -> bool:
        """One adapter always fits, however large it is."""
        is_within = num_adapters <= self.max_adapters and size_bytes <= self.max_bytes
        return num_adapters <= 1 or is_within


@dataclass(eq=False)
class Slot:
    """One adapter's weights, whether or not they are in memory."""

    read: Callable[[], LoadedAdapter]
    size_bytes: int  # an estimate until it has been read
    adapter: LoadedAdapter | None = None
    is_retired: bool = False  # unloaded or replaced, so not worth caching
    holders: set["Lease"] = field(default_factory=set)


class _Slots:
    """An ordered set of slots, which keeps the sum of their sizes."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._sizes = OrderedDict[Slot, int]()

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._sizes

    def add(self, slot: Slot) -> None:
        """A slot that is already present keeps its position, and its size is updated."""
        self.size_bytes += slot.size_bytes - self._sizes.get(slot, 0)
        self._sizes[slot] = slot.size_bytes

    def discard(self, slot: Slot) -> None:
        self.size_bytes -= self._sizes.pop(slot, 0)


class Lease:
    """Keeps an adapter in memory from when `ready` is done until release()."""

    def __init__(self, residency: "Residency", slot: Slot) -> None:
        self._residency = residency
        self.slot = slot
        self.ready: Future[None] = Future()
        self.ready.set_running_or_notify_cancel()  # only release() withdraws a lease

    @property
    def is_admitted(self) -> bool:
        """False while the lease is queued, waiting for other leases to be released."""
        return self in self.slot.holders or self.ready.done()

    def adapter(self) -> LoadedAdapter:
        """Blocks until the adapter is in memory. Raises the read's error if it failed."""
        self.ready.result()
        assert self.slot.adapter is not None, "the lease was released"
        return self.slot.adapter

    def release(self) -> None:
        """May be called at any stage, and more than once."""
        self._residency.release(self)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Residency:
    """An LRU cache of adapters within a budget. Thread-safe, and no method blocks on file I/O."""

    def __init__(self, budget: Budget) -> None:
        self.lock = threading.RLock()
        self._budget = budget
        self._readers = ThreadPoolExecutor(_NUM_READERS, "graft-adapters")
        # The least recently used come first.
        self._busy = _Slots()
        self._idle = _Slots()
        self._reading = _Slots()  # these are busy too
        self._queue: dict[Slot, list[Lease]] = {}

    def lease(self, slot: Slot) -> Lease:
        lease = Lease(self, slot)
        with self.lock:
            # While other slots are queued, new leases on the least recently used busy slot queue
            # too. That slot then drains, so constant traffic for the resident adapters cannot
            # starve another adapter.
            is_draining = bool(self._queue) and slot is next(iter(self._busy), None)
            if slot in self._busy and not is_draining:
                self._admit(slot, [lease])
            else:
                self._queue.setdefault(slot, []).append(lease)
                self._advance()
        return lease

    def release(self, lease: Lease) -> None:
        slot = lease.slot
        with self.lock:
            slot.holders.discard(lease)
            if lease in self._queue.get(slot, ()):
                self._queue[slot].remove(lease)
                if not self._queue[slot]:
                    del self._queue[slot]
            self._settle(slot)

    def retire(self, slot: Slot) -> None:
        """Frees a slot as soon as its leases have ended."""
        with self.lock:
            slot.is_retired = True
            self._settle(slot)

    def close(self) -> None:
        """Fails every lease that is still waiting."""
        with self.lock:
            waiting = [lease for leases in self._queue.values() for lease in leases]
            self._queue.clear()
            for slot in self._reading:
                waiting += slot.holders
                slot.holders.clear()
            for lease in waiting:
                lease.ready.set_exception(EngineStoppedError("The server is shutting down."))

    def _advance(self) -> None:
        while self._queue:
            slot = next(iter(self._queue))
            with_it = (len(self._busy) + 1, self._busy.size_bytes + slot.size_bytes)
            if slot not in self._busy and not self._budget.holds(*with_it):
                return
            self._admit(slot, self._queue.pop(slot))

    def _admit(self, slot: Slot, leases: list[Lease]) -> None:
        self._idle.discard(slot)
        self._busy.discard(slot)
        self._busy.add(slot)
        slot.holders.update(leases)
        if slot.adapter is not None:
            for lease in leases:
                lease.ready.set_result(None)
        elif slot not in self._reading:
            self._reading.add(slot)
            self._readers.submit(self._read, slot)

    def _read(self, slot: Slot) -> None:
        with self.lock:
            if not slot.holders:  # every lease was released before the read began
                self._reading.discard(slot)
                self._settle(slot)
                return
            if self._budget.evicts_before_reading:
                self._evict_for(len(self._busy), self._busy.size_bytes)
        adapter, failure = None, None
        try:
            adapter = slot.read()
        except Exception as error:  # any error is passed on to the waiting leases
            failure = error
        with self.lock:
            self._reading.discard(slot)
            leases = list(slot.holders)
            if adapter is None:
                slot.holders.clear()
            else:
                slot.adapter, slot.size_bytes = adapter, adapter.size_bytes
                self._busy.add(slot)
            del adapter  # a holder may release it, and expect it freed, before this returns
            self._settle(slot)
            for lease in leases:
                if failure is None:
                    lease.ready.set_result(None)
                else:
                    lease.ready.set_exception(failure)

    def _settle(self, slot: Slot) -> None:
        """Makes a slot without holders idle or frees it, then admits queued slots and evicts."""
        if not slot.holders and slot not in self._reading:
            self._busy.discard(slot)
            if slot.is_retired and slot not in self._queue:
                self._drop(slot)
            elif slot.adapter is not None:
                self._idle.add(slot)
        self._advance()
        # Adapters that are still being read are not counted, so a read that fails evicts nothing.
        self._evict_for(
            len(self._busy) - len(self._reading), self._busy.size_bytes - self._reading.size_bytes
        )

    def _evict_for(self, num_in_use: int, bytes_in_use: int) -> None:
        idle, holds = self._idle, self._budget.holds
        while idle and not holds(num_in_use + len(idle), bytes_in_use + idle.size_bytes):
            self._drop(next(iter(idle)))

    def _drop(self, slot: Slot) -> None:
        self._idle.discard(slot)
        slot.adapter = None
