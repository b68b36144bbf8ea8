"""Runs workloads in rounds, within each of which the programs take turns."""

import random
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from graft.commands.bench import processes
from graft.commands.bench.ceilings import Limits
from graft.commands.bench.results import GRAFT, Results, Row, Run, number
from graft.commands.bench.servers import BenchmarkError, Program, Server, serve
from graft.commands.bench.timed_model import TimedModel
from graft.commands.bench.workloads import MEMORY, MIXED, START, WORKLOADS, warm_up


@dataclass(frozen=True)
class Entrant:
    name: str
    program: Program
    num_rounds: int
    workloads: Collection[str]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Rounds:
    """Runs the rounds and appends them to `results`, calling `save` after each change."""

    def __init__(
        self, timed_model: TimedModel, results: Results, save: Callable[[], None] = lambda: None
    ) -> None:
        self._timed_model, self._results, self._save = timed_model, results, save
        self._started: set[str] = set()
        self.failures: list[str] = []

    def run(self, entrants: Sequence[Entrant]) -> None:
        """A failure of graft raises. Any other program just skips the rest of that workload."""
        self._results.gpu = self._timed_model.gpu
        self._set_ceilings(self._timed_model.limits)
        for name, workload in WORKLOADS.items():
            setup = workload.setup(self._results.sizes)
            takers = [e for e in entrants if name in e.workloads and e.program.can_serve(setup)]
            self._take_turns(name, takers)
        # Measure again, in case other load disturbed the first measurement.
        self._set_ceilings(self._timed_model.measure_limits())

    def _set_ceilings(self, limits: Limits | None) -> None:
        results = self._results
        if limits:
            results.limits = limits.best_with(results.limits) if results.limits else limits
        for name, workload in WORKLOADS.items():
            ceiling = self._timed_model.ceiling(workload, results.limits)
            results.rows[name] = Row(workload.title(results.sizes), workload.unit, ceiling)
        results.rows[MEMORY] = Row(MIXED.memory_title(results.sizes), "MiB")
        self._save()

    def _take_turns(self, name: str, entrants: Sequence[Entrant]) -> None:
        first = 1 + max(
            (run.round for run in self._results.runs if run.workload == name), default=0
        )
        with ExitStack() as stack:
            series = [stack.enter_context(closing(self._series(e, name, first))) for e in entrants]
            for _ in range(max((entrant.num_rounds for entrant in entrants), default=0)):
                for runs in series:
                    if run := next(runs, None):
                        self._record(run)

    def _series(self, entrant: Entrant, name: str, first: int) -> Generator[Run, None, None]:
        rounds = range(first, first + entrant.num_rounds)
        try:
            if WORKLOADS[name].needs_new_server:
                for index in rounds:
                    with self._serve(entrant, name) as server:
                        run = self._measure(entrant, server, name, index)
                    yield run
            else:
                with self._serve(entrant, name) as server:
                    yield from (self._measure(entrant, server, name, index) for index in rounds)
        except BenchmarkError as error:
            if entrant.name == GRAFT:
                raise
            self.failures.append(f"{entrant.name} failed in {name}")
            progress(f"{self.failures[-1]}: {error}")

    @contextmanager
    def _serve(self, entrant: Entrant, name: str) -> Iterator[Server]:
        workload = WORKLOADS[name]
        setup = workload.setup(self._results.sizes)
        if workload is START and entrant.name not in self._started:
            with serve(entrant.program, setup):  # brings its files into the page cache
                pass
        self._started.add(entrant.name)
        with serve(entrant.program, setup) as server:
            if workload is not START:
                warm_up(server)
            yield server

    def _measure(self, entrant: Entrant, server: Server, name: str, index: int) -> Run:
        def foreign_seconds() -> float:
            own = processes.cpu_seconds(server.process.pid) + time.process_time()
            return processes.machine_cpu_seconds() - own

        foreign, start = foreign_seconds(), time.perf_counter()
        figures = WORKLOADS[name].run(server, self._results.sizes, random.Random(f"{name}/{index}"))
        # The CPU time counters are too coarse for intervals under a second.
        other_cores = (foreign_seconds() - foreign) / max(time.perf_counter() - start, 1)
        return Run(entrant.name, name, index, figures, other_cores)

    def _record(self, run: Run) -> None:
        self._results.runs.append(run)
        self._save()
        row = self._results.rows[run.workload]
        line = f"{row.title}, round {run.round}, {run.program}: "
        line += f"{number(run.figures[run.workload])} {row.unit}"
        if run.is_disturbed:
            line += f" (other processes used {run.other_cores:.2f} cores)"
        progress(line)
