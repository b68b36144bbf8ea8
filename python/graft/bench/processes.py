"""What Linux knows of a process together with those that it started."""

import contextlib
import os
import signal
import sys
from pathlib import Path

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def _read(pid: int | str, name: str) -> str:
    """Empty if the process has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _stat(pid: int | str) -> list[str]:
    """The fields after the name, which may hold anything."""
    return _read(pid, "stat").rpartition(")")[2].split()


def family(pid: int) -> list[int]:
    """The process, and then its descendants."""
    parents = {int(each): _stat(each)[1:2] for each in os.listdir("/proc") if each.isdecimal()}
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == [str(member)]]
    return members


def peak_memory_mib(pid: int) -> float:
    peaks = (_read(each, "status").partition("VmHWM:")[2].split()[:1] for each in family(pid))
    return sum(int(peak[0]) for peak in peaks if peak) / 1024


def cpu_seconds(pid: int) -> float:
    ticks = sum(int(count) for each in family(pid) for count in _stat(each)[11:13])
    return ticks / _TICKS_PER_SECOND


def machine_cpu_seconds() -> float:
    """The busy time of the CPUs that this process may use."""
    names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    # Fields 4 and 5 are idle time, and those after 8 are counted twice.
    busy = (int(n) for line in lines if line[0] in names for n in line[1:4] + line[6:9])
    return sum(busy) / _TICKS_PER_SECOND


def kill_family(pid: int) -> None:
    for each in family(pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


def unwind_on_signals() -> None:
    """So that servers are stopped and temporary files removed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
