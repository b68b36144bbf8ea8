"""Runs commands under time limits, and writes what they print into a report as they end."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

MAX_OUTPUT_LINES = 200


@dataclass(frozen=True)
class Job:
    title: str
    command: Sequence[object]  # words and paths
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    output: str
    seconds: float = 0


def run_job(job: Job, deadline: float, environment: Mapping[str, str]) -> Outcome:
    start = time.monotonic()
    if start >= deadline:
        return Outcome("not started in time", "")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                list(map(str, job.command)),
                env={**environment, **job.environment},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome("failed to start", str(error))
        try:
            status = process.wait(deadline - start)
            verdict = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return Outcome(verdict, log.read(), time.monotonic() - start)


class Report:
    def __init__(self, path: Path, heading: str, environment: Mapping[str, str]) -> None:
        self.path = path
        self.environment = environment
        self.verdicts: list[tuple[str, Outcome]] = []
        self._lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {heading}\n")

    def run(self, seconds: float, jobs: Sequence[Job], at_once: int = 1) -> list[Outcome]:
        """The jobs share `seconds`. One that fails does not stop the others."""
        deadline = time.monotonic() + seconds

        def run_one(job: Job) -> Outcome:
            outcome = run_job(job, deadline, self.environment)
            self.add(job.title, outcome, shlex.join(map(str, job.command)))
            return outcome

        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(run_one, jobs))

    def add(self, title: str, outcome: Outcome, command: str = "") -> None:
        lines = outcome.output.splitlines()[-MAX_OUTPUT_LINES:]
        text = "\n".join([f"$ {command}", *lines] if command else lines)
        text = text.replace(f"{Path.cwd()}/", "")
        summary = f"{title}: {outcome.verdict} ({outcome.seconds:.0f} s)"
        with self._lock, self.path.open("a") as file:
            self.verdicts.append((title, outcome))
            file.write(f"\n## {summary}\n\n```\n{text}\n```\n")
            print(summary, flush=True)

    def failures(self) -> list[str]:
        fine = ("passed", "skipped")
        return [title for title, outcome in self.verdicts if outcome.verdict not in fine]
