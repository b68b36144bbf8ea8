"""Times Llama-3.1-8B's shape in AWQ through one `graft serve`, with the workloads in turns."""

import argparse
import random
from pathlib import Path
from statistics import median

from bench.markdown_table import markdown_table
from bench.models.llama import LLAMA_8B, NUM_ADAPTERS
from bench.models.repeated import TOY, adapters, checkpoint
from graft.commands.bench.results import number, spread
from graft.commands.bench.servers import Graft, Setup, serve
from graft.commands.bench.workloads import WORKLOADS, Sizes, warm_up

NAMES = ["decode", "prefill", "base", "mixed"]
SIZES = Sizes(burst_requests=64, burst_output=128, prefill=2048, decode_steps=256)
TOY_SIZES = Sizes(
    burst_requests=2,
    burst_prompt=2,
    burst_output=2,
    prefill=9,
    decode_steps=2,
    vocab_size=TOY.vocab_size,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--rounds", type=int, default=5, help="after one that is not counted")
    parser.add_argument("--toy", action="store_true", help="use a model that suits the simulator")
    arguments = parser.parse_args()
    model, sizes = (TOY, TOY_SIZES) if arguments.toy else (LLAMA_8B, SIZES)
    program = Graft(
        checkpoint(arguments.models, model),
        ["--no-enable-prefix-caching", "--lora-rebase=off"],
        adapters(arguments.models, model),
    )
    rates: dict[str, list[float]] = {name: [] for name in NAMES}
    with serve(program, Setup(sizes.burst_requests, 2 * sizes.prefill, NUM_ADAPTERS)) as server:
        warm_up(server)
        for index in range(1 + arguments.rounds):
            for name in NAMES:
                rates[name].append(WORKLOADS[name].run(server, sizes, random.Random(index))[name])
    rows = [
        [WORKLOADS[name].title(sizes), number(median(each[1:])), spread(each[1:])]
        for name, each in rates.items()
    ]
    print(markdown_table(["Workload", "Median (tok/s)", "Range"], rows))


if __name__ == "__main__":
    main()
