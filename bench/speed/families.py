"""Times gpt-oss, DeepSeek-V3, Granite 4.0-H and LFM2 against llama.cpp, and prints one table."""

import argparse
import sys
from pathlib import Path

from bench.markdown_table import markdown_table
from bench.models.shapes import SHAPES
from bench.speed import report, run
from graft.commands.bench.processes import unwind_on_signals
from graft.errors import GraftError

# Shorter than the usual workloads, with a burst's prompts still twice as long as its outputs.
SHORT = "burst_prompt=32,burst_output=16,decode_steps=32"
SIZES = {
    "gpt-oss": SHORT,
    "deepseek-v3": "burst_prompt=16,burst_output=8,decode_steps=16,prefill=256",
    "granite-4.0-h": SHORT,
    "lfm2": SHORT,
}
HEADER = ["Model", "Workload", "graft", "llama.cpp", "Ratio", "Range", "Rounds", "Ceiling", "Share"]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other flags go to bench.speed.run."
    add = parser.add_argument
    add("models", help="the folder that bench.models.make wrote")
    add("--peer", required=True, metavar="LLAMA_BIN", help="llama.cpp's binaries")
    add("--shapes", nargs="+", choices=SIZES, default=list(SIZES))
    add("--results", type=Path, metavar="FOLDER", help="gets a JSON file for each shape")
    return parser.parse_known_args()


def time_shape(shape: str, arguments: argparse.Namespace, flags: list[str]) -> list[list[str]]:
    words = [arguments.models, "--shape", shape, "--peer", arguments.peer, "--rounds", "3"]
    words += ["--sizes", SIZES[shape], "--workloads", "base", "prefill", "decode"]
    if arguments.results:
        arguments.results.mkdir(parents=True, exist_ok=True)
        words += ["--json", str(arguments.results / f"{shape}.json")]
    results = run.run(run.parse_arguments([*words, *flags]))
    peer = run.PEERS[SHAPES[shape].gguf_type]
    return [
        [
            shape,
            row.label,
            report.median_cell(results.values(name)),
            *report.peer_cells(results, name, peer),
            *results.ceiling_cells(name),
        ]
        for name, row in results.measured_rows().items()
    ]


def main() -> None:
    arguments, flags = parse_arguments()
    unwind_on_signals()
    rows, failures = [], []
    for shape in arguments.shapes:
        print(f"\n## {shape}\n", flush=True)
        try:
            rows += time_shape(shape, arguments, flags)
        except (GraftError, OSError) as error:
            failures.append(f"error: {shape}: {error}")
    print(f"\n## All\n\n{markdown_table(HEADER, rows)}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
