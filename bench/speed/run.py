"""Times graft's server against its peers', in alternating rounds, and prints Markdown tables."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.models.llama import LLAMA_1B, NUM_ADAPTERS
from bench.models.shapes import SHAPES
from bench.peers.ik_peer import IkLlamaCpp
from bench.peers.llama_peer import LlamaCpp
from bench.peers.openvino_peer import OpenVino
from bench.peers.vllm_peer import Vllm
from bench.speed import report
from graft.args.engine import EngineArgs
from graft.commands.bench.processes import unwind_on_signals
from graft.commands.bench.results import GRAFT, Results
from graft.commands.bench.rounds import Entrant, Rounds
from graft.commands.bench.servers import BenchmarkError, Program, adapter_name
from graft.commands.bench.timed_model import TimedModel
from graft.commands.bench.workloads import WORKLOADS, Sizes
from graft.commands.main import parse_args
from graft.errors import GraftError

# What --peers calls each, and what the tables do.
PEERS = {
    "Q4_0": report.MAIN_PEER,
    "Q4_K_M": "llama.cpp Q4_K_M",
    "Q8_0": "llama.cpp Q8_0",
    "MXFP4": "llama.cpp MXFP4",
    "mapped": "llama.cpp Q4_0, mapped",
    "ik-Q4_0": "ik_llama.cpp Q4_0",
    "ik-Q4_K_M": "ik_llama.cpp Q4_K_M",
    "ik-Q4_0-repacked": "ik_llama.cpp Q4_0, repacked",
    "ik-Q4_K_M-repacked": "ik_llama.cpp Q4_K_M, repacked",
    "vllm": "vLLM",
    "openvino": "OpenVINO GenAI",
}


def is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def parse_peer(text: str) -> tuple[str, int | None, list[str]]:
    name, rounds, workloads = [*text.split(":", 2), "", ""][:3]
    names = workloads.split(",") if workloads else []
    if name not in PEERS or (rounds and not is_count(rounds)) or not set(names) <= set(WORKLOADS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME[:ROUNDS[:WORKLOAD,...]], with a name from {', '.join(PEERS)} "
            f"and workloads from {', '.join(WORKLOADS)}"
        )
    return name, int(rounds) if rounds else None, names


def parse_sizes(text: str) -> Sizes:
    counts = dict(each.partition("=")[::2] for each in text.split(","))
    if not counts.keys() <= vars(Sizes()).keys() or not all(map(is_count, counts.values())):
        known = ", ".join(vars(Sizes()))
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COUNT,... with names from {known}")
    return Sizes(**{name: int(count) for name, count in counts.items()})


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, help="the folder that bench.models.make wrote")
    add("--peer", type=Path, metavar="LLAMA_BIN", help="llama.cpp's binaries")
    add("--ik", type=Path, metavar="IK_BIN", help="ik_llama.cpp's binaries")
    add("--vllm", type=Path, metavar="PYTHON", help="a Python that has vLLM's CPU build")
    add("--openvino", type=Path, metavar="PYTHON", help="a Python that has OpenVINO GenAI")
    add(
        "--peers",
        nargs="+",
        type=parse_peer,
        metavar="NAME[:ROUNDS[:WORKLOAD,...]]",
        help=f"which of {', '.join(PEERS)} run, and how much; by default Q4_0, Q4_K_M and the last "
        "two, as far as they are given",
    )
    add("--shape", choices=[LLAMA_1B.name, *SHAPES], default=LLAMA_1B.name)
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--rounds", type=int, default=5)
    add("--threads", type=int, help="for every program; by default as many as graft takes")
    add("--json", type=Path, help="gets each run as it ends; rounds are added to those it has")
    add("--sizes", type=parse_sizes, default=Sizes(), help="as in prefill=64,burst_output=8")
    add("--format", help="graft's folder or GGUF file among the models: by default the shape's")
    add("--graft-flags", default="", help="more flags, as in --graft-flags='--no-int8-rounding'")
    add("--peer-flags", default="", help="more flags for llama.cpp, which override the workload's")
    arguments = parser.parse_args(words)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    is_llama = arguments.shape == LLAMA_1B.name
    arguments.format = arguments.format or ("awq" if is_llama else SHAPES[arguments.shape].format)
    arguments.workloads = arguments.workloads or list(
        WORKLOADS if is_llama else ("base", "prefill")
    )
    arguments.models = arguments.models.resolve()
    if not is_llama:
        arguments.models /= arguments.shape
        arguments.sizes = replace(arguments.sizes, num_adapters=0)
    return arguments


def required(path: Path, remedy: str) -> Path:
    if not path.exists():
        raise BenchmarkError(f"{path} is missing. {remedy}")
    return path.absolute()


def make_timed_model(arguments: argparse.Namespace) -> TimedModel:
    model = required(arguments.models / arguments.format, "Write it with bench.models.make.")
    flags = shlex.split(arguments.graft_flags)
    if arguments.threads is not None:
        flags.append(f"--num-threads={arguments.threads}")
    args = EngineArgs.from_cli_args(parse_args(["bench", str(model), *flags]))
    adapters = [str(arguments.models / adapter_name(i)) for i in range(NUM_ADAPTERS)]
    return TimedModel(args, adapters, arguments.sizes)


def make_peer(name: str, arguments: argparse.Namespace, num_threads: int) -> Program:
    flag = name if name in ("vllm", "openvino") else "ik" if name.startswith("ik-") else "peer"
    if (path := getattr(arguments, flag)) is None:
        raise BenchmarkError(f"--peers {name} needs --{flag}. Add it.")
    if flag == name:
        kind = Vllm if name == "vllm" else OpenVino
        return kind(required(path, f"Check --{flag}."), arguments.models, num_threads)
    binaries = required(path / "llama-server", f"Check --{flag}.").parent

    def file_of(gguf_type: str) -> Path:
        path = arguments.models / f"{gguf_type}.gguf"
        return required(path, "Write it with bench.models.make --peer.")

    if flag == "ik":
        repacking = ["--run-time-repack"] * name.endswith("-repacked")
        return IkLlamaCpp(binaries, file_of(name.split("-")[1]), num_threads, repacking)
    flags = shlex.split(arguments.peer_flags)
    if name == "mapped":
        return LlamaCpp(binaries, file_of("Q4_0"), num_threads, flags, is_mapped=True)
    return LlamaCpp(binaries, file_of(name), num_threads, flags)


def default_peers(arguments: argparse.Namespace) -> list[str]:
    types = ["Q4_0", "Q4_K_M"] if (arguments.models / "Q4_K_M.gguf").exists() else ["Q4_0"]
    if arguments.shape in SHAPES:
        types = [SHAPES[arguments.shape].gguf_type]
    others = [name for name in ("vllm", "openvino") if getattr(arguments, name)]
    return (types if arguments.peer else []) + others


def make_entrants(arguments: argparse.Namespace, timed_model: TimedModel) -> list[Entrant]:
    """graft runs first in each round, and in every round and workload that a peer has."""
    entrants = [Entrant(GRAFT, timed_model.program, arguments.rounds, arguments.workloads)]
    num_threads = (
        timed_model.limits.num_threads if timed_model.limits else len(os.sched_getaffinity(0))
    )
    for name, rounds, names in arguments.peers or map(parse_peer, default_peers(arguments)):
        rounds = min(rounds or arguments.rounds, arguments.rounds)
        names = [each for each in arguments.workloads if each in (names or WORKLOADS)]
        program = make_peer(name, arguments, num_threads)
        entrants.append(Entrant(PEERS[name], program, rounds, names))
    return entrants


def circumstances(results: Results) -> tuple[object, ...]:
    kernels = results.limits and (results.limits.instruction_set, results.limits.num_threads)
    return results.model, results.sizes, results.cpu, kernels


def open_results(path: Path | None, timed_model: TimedModel) -> Results:
    new = Results(timed_model.name, timed_model.sizes, limits=timed_model.limits)
    old = report.load(path) if path and path.exists() else new
    if circumstances(old) != circumstances(new):
        raise BenchmarkError(
            f"{path} is of another model, CPU, number of threads or --sizes. Name a new file."
        )
    return old


def run(arguments: argparse.Namespace) -> Results:
    timed_model = make_timed_model(arguments)
    entrants, results = (
        make_entrants(arguments, timed_model),
        open_results(arguments.json, timed_model),
    )

    def save() -> None:
        if arguments.json:
            staged = arguments.json.with_name(f".{arguments.json.name}.new")
            staged.write_text(json.dumps(results.as_json(), indent=2))
            staged.replace(arguments.json)

    rounds = Rounds(timed_model, results, save)
    try:
        rounds.run(entrants)
    finally:
        if results.runs:  # even after a failure or an interrupt
            print(report.markdown(results))
    if rounds.failures:
        raise BenchmarkError(f"{'; '.join(rounds.failures)}.")
    return results


def main() -> None:
    arguments = parse_arguments()
    unwind_on_signals()
    try:
        run(arguments)
    except (GraftError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
