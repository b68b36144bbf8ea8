"""The memory and CPU time of a process together with its descendants."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import psutil


def family(pid: int) -> list[psutil.Process]:
    """The process, and then its descendants. Empty if it has ended."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _sum_over_family(pid: int, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):  # it has ended meanwhile
            total += measure(process)
    return total


def peak_memory_mib(pid: int) -> float:
    def peak_kib(process: psutil.Process) -> float:
        # psutil reports only the current resident size on Linux, not its peak.
        peak = re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes())
        return int(peak[1]) if peak else 0

    return _sum_over_family(pid, peak_kib) / 1024


def cpu_seconds(pid: int) -> float:
    return _sum_over_family(pid, lambda process: sum(process.cpu_times()[:2]))  # user and system


def machine_cpu_seconds() -> float:
    """The busy time of the CPUs that this process may use."""
    allowed = os.sched_getaffinity(0)
    return sum(
        cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq + cpu.steal
        for index, cpu in enumerate(psutil.cpu_times(percpu=True))
        if index in allowed
    )


def kill_family(pid: int) -> None:
    for process in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def unwind_on_signals() -> None:
    """Turns signals into SystemExit, so that servers are stopped and temporary files removed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
