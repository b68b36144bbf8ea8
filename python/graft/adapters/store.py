"""Adapters by name. A request keeps its leased adapter even if the name is unloaded or replaced."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from graft.adapters.folder import AdapterFolder
from graft.adapters.loader import FirstRead, LoadedAdapter, Loader, Source
from graft.adapters.mix import read_mix
from graft.adapters.residency import Budget, Lease, Residency, Slot
from graft.checkpoint.layout import Stamp, stamp, weight_bytes
from graft.errors import InvalidRequestError, OptionError, brief
from graft.types.lora_request import LoRAMix, LoRARequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    name: str
    path: str
    base_model_name: str | None = None
    first_read: FirstRead | None = None
    is_in_memory: bool = False


class _Entry:
    """The adapter that a name refers to. Replacing the adapter creates a new entry."""

    def __init__(self, loader: Loader, name: str, path: str, base_model_name: str | None) -> None:
        folder = Path(os.path.expanduser(path))
        self.name = name
        self.base_model_name = base_model_name
        self.source = Source(loader, name, path)
        self.stamp: Stamp = stamp(folder)
        self.slot = Slot(self.source.read, weight_bytes(folder))

    def listing(self) -> Listing:
        source, is_in_memory = self.source, self.slot.adapter is not None
        return Listing(
            self.name, source.path, self.base_model_name, source.first_read, is_in_memory
        )


_Members = tuple[tuple[_Entry, float], ...]


class UnknownAdapterError(LookupError):
    """Its argument is the name."""


class AdapterStore:
    """Maps names to adapters and leases them to requests.

    A mix is one more adapter in the budget, with a slot of its own. So a request holds one lease
    however many members it names, and requests cannot deadlock over the members.

    Thread-safe. lease() and remove() never touch the disk.
    """

    def __init__(self, loader: Loader, budget: Budget, *, enabled: bool) -> None:
        self._loader = loader
        self._residency = Residency(budget)
        self._lock = self._residency.lock
        self._folder: AdapterFolder | None = None
        self._enabled = enabled
        self._entries: dict[str, _Entry] = {}
        # A mix is forgotten once it is neither leased nor in memory.
        self._mixes = WeakValueDictionary[_Members, Slot]()

    def use_folder(self, folder: AdapterFolder) -> None:
        self._check_enabled()
        self._folder = folder

    def lease(self, name: str) -> Lease | None:
        """Leases the adapter registered as `name`. None if there is none."""
        with self._lock:
            entry = self._entries.get(name)
            return self._residency.lease(entry.slot) if entry else None

    def discover(self, name: str) -> Lease | None:
        """As lease(), but an unknown name is looked for in the folder of adapters."""
        path = self._folder and self._folder.find(name)
        if not path:
            return self.lease(name)
        entry = self._new_entry(name, path, None)
        with self._lock:
            # Register the name before reading, so that concurrent first uses share one read.
            entry = self._entries.setdefault(name, entry)
            lease = self._residency.lease(entry.slot)
            lease.ready.add_done_callback(functools.partial(self._forget_if_unread, entry))
        return lease

    def add(
        self, name: str, path: str, base_model_name: str | None = None, *, replace: bool = True
    ) -> Lease:
        """Registers an adapter as `name` only once it is read, so a failure changes nothing."""
        entry = self._new_entry(name, path, base_model_name)

        def read() -> LoadedAdapter:
            entry.slot.read = entry.source.read
            adapter = entry.source.read()
            self._publish(entry, replace)
            return adapter

        entry.slot.read = read
        with self._lock:
            self._check_free(name, replace)
            return self._residency.lease(entry.slot)

    def load(self, name: str, path: str, base_model_name: str | None = None) -> None:
        with self.add(name, path, base_model_name) as lease:
            lease.adapter()

    def lease_requested(self, request: LoRARequest) -> Lease:
        """Loads on first use, and reloads if the name's path or files have changed."""
        now = stamp(Path(os.path.expanduser(request.path)))
        with self._lock:
            if known := self._unchanged(request, now):
                return self._residency.lease(known.slot)
        return self.add(request.name, request.path, request.base_model_name)

    def lease_mix(self, weights: Sequence[tuple[str, float]]) -> Lease:
        """Leases the weighted sum of what the names mean now, in the folder of adapters too."""
        found = {}
        for name, _ in weights:
            if name not in self._entries and (path := self._folder and self._folder.find(name)):
                found[name] = self._new_entry(name, path, None)
        with self._lock:
            for name, _ in weights:
                if name not in self._entries and name not in found:
                    raise UnknownAdapterError(name)
            entries = [self._entries.setdefault(name, entry) for name, entry in found.items()]
            lease = self._lease_sum([(self._entries[name], weight) for name, weight in weights])
            for entry in entries:
                lease.ready.add_done_callback(functools.partial(self._forget_if_unread, entry))
        return lease

    def lease_requested_mix(self, mix: LoRAMix) -> Lease:
        """Treats each member as lease_requested() does."""
        fresh = {
            one: self._new_entry(one.name, one.path, one.base_model_name) for one, _ in mix.members
        }
        with self._lock:
            used = {one: self._unchanged(one, new.stamp) or new for one, new in fresh.items()}
            return self._lease_sum(
                [(used[one], weight) for one, weight in mix.members],
                unpublished=[entry for one, entry in used.items() if entry is fresh[one]],
            )

    def remove(self, name: str) -> bool:
        """The memory is freed once the requests that hold the adapter have ended."""
        with self._lock:
            entry = self._entries.pop(name, None)
            if entry:
                self._retire(entry)
        return entry is not None

    def is_in_folder(self, name: str) -> bool:
        return bool(self._folder and self._folder.find(name))

    def listings(self) -> list[Listing]:
        """The registered adapters, followed by the other adapters in the folder."""
        with self._lock:
            known = {name: entry.listing() for name, entry in self._entries.items()}
        rest = [Listing(name, path) for name, path in self._folder or () if name not in known]
        return [*known.values(), *rest]

    def close(self) -> None:
        self._residency.close()

    def _new_entry(self, name: str, path: str, base_model_name: str | None) -> _Entry:
        self._check_enabled()
        return _Entry(self._loader, name, path, base_model_name)

    def _unchanged(self, request: LoRARequest, now: Stamp) -> _Entry | None:
        """The registered adapter that can serve `request`, whose files have the stamp `now`."""
        known = self._entries.get(request.name)
        if not known or known.source.path != request.path or request.load_inplace:
            return None
        if now in (known.stamp, ()):
            return known
        logger.warning(
            "Adapter %s: its files have changed, and are read again", brief(request.name)
        )
        return None

    def _lease_sum(
        self, given: list[tuple[_Entry, float]], unpublished: Sequence[_Entry] = ()
    ) -> Lease:
        """The `unpublished` members are registered only once the mix is read, as in add()."""
        members = tuple(sorted(given, key=lambda member: (member[0].name, member[1])))
        pending = list(unpublished)

        def read() -> LoadedAdapter:
            adapter = read_mix(self._loader, [(entry.source, weight) for entry, weight in members])
            while pending:
                self._publish(pending.pop(), replace=True)
            return adapter

        # A mix holds its A in float32, where the files may have 16 bits.
        estimate = 2 * sum(entry.slot.size_bytes for entry, _ in members)
        return self._residency.lease(self._mixes.setdefault(members, Slot(read, estimate)))

    def _retire(self, entry: _Entry) -> None:
        """Frees an adapter, and each mix of it, once no request holds them."""
        self._residency.retire(entry.slot)
        for members, slot in list(self._mixes.items()):
            if any(member is entry for member, _ in members):
                self._residency.retire(slot)

    def _check_enabled(self) -> None:
        if not self._enabled:
            raise OptionError("No adapter can be loaded while enable_lora is off.")

    def _check_free(self, name: str, replace: bool) -> None:
        if name in self._entries and not replace:
            raise InvalidRequestError(
                f"The adapter {brief(name)} has already been loaded. Set load_inplace to replace "
                "it, or choose another lora_name.",
                "lora_name",
            )

    def _publish(self, entry: _Entry, replace: bool) -> None:
        with self._lock:
            self._check_free(entry.name, replace)
            earlier = self._entries.get(entry.name)
            self._entries[entry.name] = entry
            if earlier:
                self._retire(earlier)

    def _forget_if_unread(self, entry: _Entry, _ready: object) -> None:
        """Unregisters an adapter whose first read failed, so that the next use retries."""
        with self._lock:
            if entry.source.first_read is None and self._entries.get(entry.name) is entry:
                self.remove(entry.name)
