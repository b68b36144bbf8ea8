"""Measures how graft's time and memory grow with the model, the prompt and the requests."""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.markdown_table import markdown_table
from bench.models.llama import LLAMA_1B, LLAMA_8B, Llama
from bench.models.repeated import checkpoint
from graft.commands.bench.processes import unwind_on_signals
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, serve
from graft.commands.bench.workloads import random_prompt
from graft.commands.screen import counted

SHORT_PROMPT = 128
SHORT_OUTPUT = 17
BURST_OUTPUT = 64
# Attention is under 2% of this prompt's work, so it gives the rate of the linear layers.
LINEAR_PROMPT = 512
MIN_ATTENTION_SHARE = 0.1  # of the linear work; less is lost in the noise of a subtraction
MIB = 2**20


@dataclass(frozen=True)
class Case:
    title: str
    model: Llama
    prompt_length: int
    output_length: int
    num_requests: int = 1

    @property
    def held_bytes(self) -> float:
        return self.model.held_bytes(self.num_requests * (self.prompt_length + self.output_length))


@dataclass(frozen=True)
class Result:
    case: Case
    start_seconds: float  # from starting the process to a first token
    peak_bytes: float
    prefill_seconds: float
    step_seconds: float  # of one request's decode
    total_seconds: float


@dataclass(frozen=True)
class Point:
    case: Case
    cost: float
    work: float


@dataclass(frozen=True)
class Unit:
    """Each factor turns seconds, bytes or multiply-adds into the unit that is printed."""

    cost: tuple[float, str]
    work: tuple[float, str]
    ratio: tuple[float, str]


COMPUTE = Unit((1, "s"), (1e-9, "G multiply-adds"), (1e12, "ps"))
READ = Unit((1e3, "ms"), (1 / MIB, "MiB"), (1e12, "ps"))
MEMORY = Unit((1 / MIB, "MiB"), (1 / MIB, "MiB"), (1, "bytes"))


def run_once(server: Server, case: Case, rng: random.Random) -> tuple[float, float, float]:
    """Returns the seconds of the prefill, of a step of decode, and of the whole."""
    length, vocab_size = case.prompt_length, case.model.vocab_size
    prompts = [random_prompt(rng, length, vocab_size) for _ in range(case.num_requests)]
    with ThreadPoolExecutor(case.num_requests) as pool:
        replies = list(pool.map(server.complete, prompts, [case.output_length] * len(prompts)))
    sent, first = min(reply.sent for reply in replies), replies[0]
    step = (first.last_token - first.first_token) / (case.output_length - 1)
    return first.first_token - sent, step, max(reply.last_token for reply in replies) - sent


def measure(case: Case, arguments: argparse.Namespace) -> Result:
    folder = checkpoint(arguments.models, case.model)
    with (folder / "model.safetensors").open("rb") as file:
        while file.read(16 * MIB):  # into the page cache
            pass
    program = Graft(folder, ["--no-enable-prefix-caching"])
    rng = random.Random(0)
    with serve(
        program, Setup(case.num_requests, case.prompt_length + case.output_length)
    ) as server:
        start = server.complete(" banana", 1).last_token - server.started
        deadline = time.perf_counter() + arguments.seconds
        runs = [run_once(server, case, rng)]
        while time.perf_counter() < deadline:
            runs.append(run_once(server, case, rng))
        peak = server.peak_memory_mib() * MIB
    print(f"{case.title}: {counted(len(runs), 'run')}", file=sys.stderr)
    return Result(case, start, peak, *map(statistics.median, zip(*runs, strict=True)))


def show(value: float, unit: tuple[float, str]) -> str:
    value *= unit[0]
    return f"{value:,.0f} {unit[1]}" if abs(value) >= 100 else f"{value:.3g} {unit[1]}"


def rows(title: str, unit: Unit, points: list[Point]) -> list[list[str]]:
    table = []
    for before, point in zip([None, *points], points, strict=False):
        cells = ["" if before else title, point.case.title]
        cells += [show(point.cost, unit.cost), show(point.work, unit.work)]
        cells += [show(point.cost / point.work, unit.ratio), ""]
        if before:
            cells[-1] = show((point.cost - before.cost) / (point.work - before.work), unit.ratio)
        table.append(cells)
    return table


def prefill_rows(results: list[Result]) -> list[list[str]]:
    points = [
        Point(r.case, r.prefill_seconds, r.case.model.work(r.case.prompt_length)) for r in results
    ]
    return rows("Prefill", COMPUTE, points)


def attention_rows(results: list[Result], short: Result) -> list[list[str]]:
    """Attention's time is what the linear work, at the rate of `short`, leaves of the prefill."""
    model = short.case.model
    seconds_each = short.prefill_seconds / model.work(short.case.prompt_length)
    points = []
    for result in results:
        length = result.case.prompt_length
        linear, attention = model.linear_work(length), model.attention_work(length)
        if attention >= MIN_ATTENTION_SHARE * linear:
            seconds = result.prefill_seconds - seconds_each * linear
            points.append(Point(result.case, seconds, attention))
    return rows("Attention in it", COMPUTE, points)


def decode_rows(results: list[Result]) -> list[list[str]]:
    points = [Point(r.case, r.step_seconds, r.case.held_bytes) for r in results]
    return rows("A step of decode", READ, points)


def start_rows(results: list[Result]) -> list[list[str]]:
    points = [Point(r.case, r.start_seconds, r.case.held_bytes) for r in results]
    return rows("Start to first token", READ, points)


def memory_rows(results: list[Result]) -> list[list[str]]:
    points = [Point(r.case, r.peak_bytes, r.case.held_bytes) for r in results]
    return rows("Peak memory", MEMORY, points)


def by_model(arguments: argparse.Namespace) -> list[list[str]]:
    models = [model.cut(arguments.model_layers) for model in (LLAMA_1B, LLAMA_8B)]
    results = [measure(Case(m.name, m, SHORT_PROMPT, SHORT_OUTPUT), arguments) for m in models]
    return prefill_rows(results) + decode_rows(results) + start_rows(results) + memory_rows(results)


def by_prompt(arguments: argparse.Namespace) -> list[list[str]]:
    model = LLAMA_1B.cut(arguments.layers)
    short, *results = (
        measure(Case(f"{length:,} tokens", model, length, SHORT_OUTPUT), arguments)
        for length in (LINEAR_PROMPT, *arguments.prompts)
    )
    times = prefill_rows(results) + attention_rows(results, short) + decode_rows(results)
    return times + memory_rows(results)


def by_requests(arguments: argparse.Namespace) -> list[list[str]]:
    model = LLAMA_1B.cut(arguments.layers)
    results = [
        measure(Case(f"{count} requests", model, SHORT_PROMPT, BURST_OUTPUT, count), arguments)
        for count in arguments.requests
    ]
    work = model.work(SHORT_PROMPT, BURST_OUTPUT)
    points = [Point(r.case, r.total_seconds, r.case.num_requests * work) for r in results]
    return rows("All replies", COMPUTE, points) + memory_rows(results)


PARTS = {"model": by_model, "prompt": by_prompt, "requests": by_requests}
HEADER = ["", "Case", "Measured", "Work", "Per unit of work", "Per added unit"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, help="where the models are written the first time, and kept")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--model-layers", type=int, help="layers kept for `model`; by default all")
    add("--layers", type=int, default=2, help="layers kept for `prompt` and `requests`")
    add("--prompts", nargs="+", type=int, default=[2000, 8000, 32_000], help="in tokens")
    add("--requests", nargs="+", type=int, default=[16, 40, 160], help="sent at once")
    add("--seconds", type=float, default=10, help="a case is repeated until these have passed")
    arguments = parser.parse_args()
    if any(count is not None and count < 2 for count in (arguments.layers, arguments.model_layers)):
        parser.error("keep at least 2 layers: the last skips most of a prompt's work")
    arguments.prompts = sorted(set(arguments.prompts))
    arguments.requests = sorted(set(arguments.requests))
    if arguments.prompts[0] <= LINEAR_PROMPT or arguments.requests[0] < 1:
        parser.error(f"--prompts must be over {LINEAR_PROMPT}, and --requests at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    unwind_on_signals()
    try:
        for name in arguments.parts:
            print(markdown_table(HEADER, PARTS[name](arguments)), end="\n\n", flush=True)
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
