"""The order of loads and evictions, with no engine: an adapter here is only a size."""

import random
import threading
import weakref
from dataclasses import dataclass

import pytest
from support import PATIENCE_SECONDS, wait_until

from graft import AdapterError, EngineStoppedError
from graft.adapters.residency import Budget, Residency, Slot


@dataclass(eq=False)
class Weights:
    name: str
    size_bytes: int


class Disk:
    def __init__(self, **sizes):
        self.reads = []
        self.alive = weakref.WeakSet()
        self.broken = set()
        self.open = threading.Event()
        self.open.set()
        self.slots = {
            name: Slot(lambda name=name, size=size: self._read(name, size), size)
            for name, size in sizes.items()
        }

    def _read(self, name, size):
        self.reads.append(name)
        assert self.open.wait(PATIENCE_SECONDS)
        if name in self.broken:
            raise AdapterError(name)
        self.alive.add(weights := Weights(name, size))
        return weights

    def names_alive(self):
        return "".join(sorted(weights.name for weights in self.alive))


def held(residency, slot):
    lease = residency.lease(slot)
    lease.ready.result(PATIENCE_SECONDS)
    return lease


def use(residency, disk, names):
    for name in names:
        held(residency, disk.slots[name]).release()


@pytest.mark.parametrize(("evicts_first", "alive"), [(False, "ab"), (True, "b")])
def test_a_gpus_budget_makes_room_before_a_read(evicts_first, alive):
    disk = Disk(a=10, b=10, c=10)
    residency = Residency(Budget(20, evicts_before_reading=evicts_first))
    use(residency, disk, "ab")
    disk.open.clear()
    residency.lease(disk.slots["c"])
    wait_until(lambda: "c" in disk.reads)
    assert disk.names_alive() == alive
    disk.open.set()


@pytest.mark.parametrize("budget", [Budget(29), Budget(1000, 2)])
def test_the_least_recently_used_is_evicted(budget):
    disk, residency = Disk(a=10, b=10, c=10), Residency(budget)
    use(residency, disk, "abac")
    assert (disk.names_alive(), disk.reads) == ("ac", list("abc"))


def test_an_adapter_over_the_budget_is_held_alone():
    disk, residency = Disk(a=1, b=100), Residency(Budget(10))
    use(residency, disk, "abb")
    assert (disk.names_alive(), disk.reads) == ("b", list("ab"))


def test_first_uses_share_a_read_that_holds_up_no_other():
    disk, residency = Disk(a=1, b=1), Residency(Budget(10))
    use(residency, disk, "a")
    disk.open.clear()
    leases = [residency.lease(disk.slots["b"]) for _ in range(8)]
    use(residency, disk, "a")
    assert not any(lease.ready.done() for lease in leases)
    disk.open.set()
    assert len({lease.adapter() for lease in leases}) == 1
    assert disk.reads == list("ab")


def test_a_failed_read_evicts_nothing_and_is_tried_again():
    disk, residency = Disk(a=1, b=1), Residency(Budget(10, 1))
    disk.broken.add("b")
    with pytest.raises(AdapterError):
        use(residency, disk, "ab")
    assert disk.names_alive() == "a"
    disk.broken.clear()
    use(residency, disk, "b")
    assert disk.names_alive() == "b"


def test_a_waiter_starts_once_the_requests_before_it_have_ended():
    disk, residency = Disk(a=1, b=1), Residency(Budget(10, 1))
    running = held(residency, disk.slots["a"])
    waiter, later = residency.lease(disk.slots["b"]), residency.lease(disk.slots["a"])
    assert (waiter.is_admitted, later.is_admitted) == (False, False)
    running.release()
    assert waiter.adapter().name == "b"
    assert not later.is_admitted
    waiter.release()
    assert later.adapter().name == "a"


@pytest.mark.parametrize("stage", ["queued", "reading", "ready"])
def test_a_retired_adapter_is_freed_wherever_its_lease_was_given_up(stage):
    disk, residency = Disk(a=1, b=1), Residency(Budget(10, 1))
    blocker = held(residency, disk.slots["a"])
    disk.open.clear()
    lease = residency.lease(disk.slots["b"])
    if stage != "queued":
        blocker.release()
        wait_until(lambda: "b" in disk.reads)
    if stage == "ready":
        disk.open.set()
        lease.ready.result(PATIENCE_SECONDS)
    lease.release()
    residency.retire(disk.slots["b"])
    disk.open.set()
    blocker.release()
    use(residency, disk, "a")
    assert disk.names_alive() == "a"


def test_closing_fails_what_is_queued_or_being_read():
    disk, residency = Disk(a=1, b=1), Residency(Budget(10, 1))
    disk.open.clear()
    leases = [residency.lease(slot) for slot in disk.slots.values()]
    residency.close()
    disk.open.set()
    assert all(isinstance(lease.ready.exception(0), EngineStoppedError) for lease in leases)


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_stays_within_the_budget_and_ends(seed):
    generator = random.Random(seed)
    disk = Disk(**{name: generator.randint(1, 5) for name in "abcdefgh"})
    residency, leases = Residency(Budget(9, 3)), []
    for _ in range(200):
        if leases and generator.random() < 0.45:
            leases.pop(generator.randrange(len(leases))).release()
        else:
            leases.append(residency.lease(generator.choice(list(disk.slots.values()))))
        with residency.lock:
            in_use = {lease.slot for lease in leases if lease.is_admitted}
        assert len(in_use) <= 3
        assert sum(slot.size_bytes for slot in in_use) <= 9
    while leases:
        wait_until(lambda: any(lease.ready.done() for lease in leases))
        lease = next(lease for lease in leases if lease.ready.done())
        assert lease.adapter().size_bytes == lease.slot.size_bytes
        leases.remove(lease)
        lease.release()
    wait_until(lambda: sum(weights.size_bytes for weights in list(disk.alive)) <= 9)
