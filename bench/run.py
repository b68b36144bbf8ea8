"""Times graft's server against llama.cpp's, in alternating rounds, and prints a Markdown table."""

import argparse
import json
import os
import random
import shlex
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import shape
from qwen_shapes import SHAPES
from report import GRAFT, PEER, Report
from servers import BenchmarkError, Graft, Peer, Program, Server, Setup, serve
from workloads import START, WORKLOADS, warm_up

WITH_ADAPTERS = {"mixed", "shared"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, help="the folder that make_models.py wrote")
    add("--peer", type=Path, help="llama.cpp's binaries; without it graft runs alone")
    add("--shape", choices=[shape.NAME, *SHAPES], default=shape.NAME)
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--json", type=Path, help="where to write every round's figures")
    add("--graft", type=Path, default=Path(sys.executable).with_name("graft"), help="the program")
    add("--format", help="graft's checkpoint in the models folder: awq, or w4a16 for Qwen")
    add("--peer-type", default="Q4_0", help="llama.cpp's model in the models folder")
    add("--graft-flags", default="", help="more flags, as in --graft-flags='--no-int8-rounding'")
    add("--peer-flags", default="", help="more flags, which override the workload's")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    is_llama = arguments.shape == shape.NAME
    arguments.format = arguments.format or ("awq" if is_llama else "w4a16")
    arguments.workloads = arguments.workloads or list(
        WORKLOADS if is_llama else ("base", "prefill")
    )
    if not is_llama:
        arguments.models /= arguments.shape
        if names := WITH_ADAPTERS.intersection(arguments.workloads):
            parser.error(f"--workloads {min(names)} needs adapters, which only {shape.NAME} has")
    return arguments


def find_programs(arguments: argparse.Namespace) -> dict[str, Program]:
    models, threads = arguments.models.resolve(), arguments.threads
    flags = shlex.split(arguments.graft_flags)
    programs: dict[str, Program] = {
        GRAFT: Graft(arguments.graft.absolute(), models / arguments.format, threads, flags)
    }
    if arguments.peer:
        model, flags = models / f"{arguments.peer_type}.gguf", shlex.split(arguments.peer_flags)
        programs[PEER] = Peer(arguments.peer.absolute() / "llama-server", model, threads, flags)
    for program in programs.values():
        if not program.executable.is_file():
            raise BenchmarkError(f"{program.executable} is missing. Check --graft and --peer.")
        if not program.model.exists():
            raise BenchmarkError(f"{program.model} is missing. Write it with make_models.py.")
    return programs


def foreign_cpu_seconds(server: Server) -> float:
    """Returns a counter of the CPU time that neither the server nor this process has used."""
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    busy = sum(ticks) - ticks[3] - ticks[4]  # all but idle and iowait
    return busy / os.sysconf("SC_CLK_TCK") - server.cpu_seconds() - time.process_time()


def measure(report: Report, side: str, server: Server, workload: str, round_index: int) -> None:
    foreign, start = foreign_cpu_seconds(server), time.perf_counter()
    figures = WORKLOADS[workload].run(server, random.Random(f"{workload}/{round_index}"))
    # The counters tick too slowly to judge less than a second.
    other_cores = (foreign_cpu_seconds(server) - foreign) / max(time.perf_counter() - start, 1)
    print(f"Round {round_index + 1}, {report.add(side, figures, other_cores)}", file=sys.stderr)


def run_on_shared_servers(
    report: Report, programs: dict[str, Program], setup: Setup, workloads: list[str], rounds: int
) -> None:
    with ExitStack() as stack:
        servers = {side: stack.enter_context(serve(each, setup)) for side, each in programs.items()}
        for server in servers.values():
            warm_up(server)
        for round_index in range(rounds):
            for workload in workloads:
                for side, server in servers.items():
                    measure(report, side, server, workload, round_index)


def run_on_fresh_servers(
    report: Report, programs: dict[str, Program], setup: Setup, workloads: list[str], rounds: int
) -> None:
    for program in programs.values():
        with serve(program, setup) as server:  # brings its files into the page cache
            warm_up(server)
    for round_index in range(rounds):
        for workload in workloads:
            for side, program in programs.items():
                with serve(program, setup) as server:
                    measure(report, side, server, workload, round_index)


def run_workloads(report: Report, arguments: argparse.Namespace) -> None:
    programs = find_programs(arguments)
    by_setup: dict[Setup, list[str]] = {}
    for name, workload in WORKLOADS.items():
        if name in arguments.workloads:
            has_adapters = arguments.shape == shape.NAME
            setup = workload.setup if has_adapters else replace(workload.setup, num_adapters=0)
            by_setup.setdefault(setup, []).append(name)
    for setup, workloads in by_setup.items():
        run = run_on_fresh_servers if setup == START else run_on_shared_servers
        run(report, programs, setup, workloads, arguments.rounds)


def main() -> None:
    arguments = parse_arguments()
    report = Report(vars(arguments))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so the servers are stopped
    try:
        run_workloads(report, arguments)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    finally:
        # A failure or an interrupt keeps the rounds that were finished.
        if report.samples:
            print(report.markdown())
            if arguments.json:
                arguments.json.write_text(json.dumps(report.as_json(), indent=2, default=str))


if __name__ == "__main__":
    main()
