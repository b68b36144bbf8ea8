"""The measurements of every run, and their summary for a table."""

import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from graft.base.files import Json
from graft.commands.bench.ceilings import Limits
from graft.commands.bench.workloads import Figures, Sizes
from graft.commands.screen import counted

GRAFT = "graft"
# A run counts as disturbed if other processes used more cores than this beside it.
_MAX_OTHER_CORES = 0.15


def cpu_name() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def spread(values: list[float]) -> str:
    return f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""


@dataclass(frozen=True)
class Run:
    program: str
    workload: str
    round: int
    figures: Figures
    other_cores: float

    @property
    def is_disturbed(self) -> bool:
        return self.other_cores > _MAX_OTHER_CORES


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    ceiling: float | None = None

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit})"


@dataclass
class Results:
    model: str
    sizes: Sizes
    cpu: str = field(default_factory=cpu_name)
    limits: Limits | None = None
    rows: dict[str, Row] = field(default_factory=dict)  # by the name of the measurement
    runs: list[Run] = field(default_factory=list)
    gpu: str | None = None  # the one that graft ran on

    def by_round(self, figure: str, program: str = GRAFT) -> dict[int, float]:
        runs = (run for run in self.runs if run.program == program and figure in run.figures)
        return {run.round: run.figures[figure] for run in runs}

    def values(self, figure: str, program: str = GRAFT) -> list[float]:
        return list(self.by_round(figure, program).values())

    def measured_rows(self, program: str = GRAFT) -> dict[str, Row]:
        return {name: row for name, row in self.rows.items() if self.values(name, program)}

    def share(self, figure: str) -> float | None:
        """graft's median as a fraction of the ceiling."""
        ceiling = self.rows[figure].ceiling
        return median(self.values(figure)) / ceiling if ceiling else None

    def ceiling_cells(self, figure: str) -> list[str]:
        ceiling = self.rows[figure].ceiling
        return [number(ceiling), f"{self.share(figure):.0%}"] if ceiling else ["", ""]

    def notes(self) -> list[str]:
        machine = f"{self.gpu}, beside {self.cpu}." if self.gpu else f"{self.cpu}."
        notes = [f"{machine} {self.limits.describe()}" if self.limits else machine]
        if num_disturbed := sum(run.is_disturbed for run in self.runs):
            runs = counted(len(self.runs), "run")
            notes.append(f"Other processes disturbed {num_disturbed} of {runs}.")
        return notes

    def as_json(self) -> Json:
        summary = {
            name: {"median": median(values), "min": min(values), "max": max(values)}
            | {"share": self.share(name)}
            for name in self.rows
            if (values := self.values(name))
        }
        return asdict(self) | {"summary": summary}
