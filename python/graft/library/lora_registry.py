"""Maps the integer adapter ids of vLLM's API to the names that AdapterStore uses."""

import sys
from collections.abc import Callable

from graft.adapters.residency import Budget, Lease, Residency, Slot
from graft.adapters.store import AdapterStore
from graft.errors import InvalidRequestError, brief
from graft.types.lora_request import AnyLoRA, LoRAMix, LoRARequest

# Returns once the budget admits the lease, if that needs the caller to do more than wait.
_WaitForRoom = Callable[[Lease], None]


class LoRARegistry:
    def __init__(self, store: AdapterStore) -> None:
        self._store = store
        self._requests: dict[int, LoRARequest] = {}  # the last request that loaded, by id
        # Pinned adapters are held outside the store's budget, so they never block other adapters.
        self._unlimited = Residency(Budget(sys.maxsize))
        self._pinned: dict[str, tuple[str, Slot]] = {}  # name -> (path, slot)

    def lease(self, lora: AnyLoRA) -> Lease:
        if isinstance(lora, LoRAMix):
            requests = [request for request, _ in lora.members]
            for request in requests:
                self._pinned_slot(request)
            lease = self._store.lease_requested_mix(lora)
        else:
            requests, slot = [lora], self._pinned_slot(lora)
            lease = self._unlimited.lease(slot) if slot else self._store.lease_requested(lora)

        def remember(_: object) -> None:
            if lease.ready.exception() is None:
                self._requests.update({request.adapter_id: request for request in requests})

        lease.ready.add_done_callback(remember)
        return lease

    def add(self, request: LoRARequest, wait: _WaitForRoom = lambda _: None) -> bool:
        with self.lease(request) as lease:
            wait(lease)
            lease.adapter()
        self._requests[request.adapter_id] = request  # remember() may not have run yet
        return True

    def remove(self, lora_id: int) -> bool:
        """Unloads an adapter. Running requests keep it until they finish."""
        request = self._requests.pop(lora_id, None)
        if request is None:
            return False
        self._unpin(request.name)
        return self._store.remove(request.name)

    def pin(self, lora_id: int, wait: _WaitForRoom = lambda _: None) -> bool:
        if lora_id not in self._requests:
            raise InvalidRequestError(
                f"No adapter has the id {brief(lora_id)}. Call add_lora first.", "lora_id"
            )
        request = self._requests[lora_id]
        if request.name not in self._pinned:
            with self._store.lease_requested(request) as lease:
                wait(lease)
                adapter = lease.adapter()
            self._pinned[request.name] = request.path, Slot(lambda: adapter, 0, adapter)
        return True

    def ids_in_memory(self) -> set[int]:
        names = {one.name for one in self._store.listings() if one.is_in_memory}
        names.update(self._pinned)
        return {i for i, request in self._requests.copy().items() if request.name in names}

    def _pinned_slot(self, request: LoRARequest) -> Slot | None:
        """Ends the pin on the request's name if the request replaces that adapter."""
        path, slot = self._pinned.get(request.name, (None, None))
        if path == request.path and not request.load_inplace:
            return slot
        self._unpin(request.name)
        return None

    def _unpin(self, name: str) -> None:
        if pinned := self._pinned.pop(name, None):
            self._unlimited.retire(pinned[1])
