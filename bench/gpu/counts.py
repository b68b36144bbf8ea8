"""Counts what decides a GPU's speed, for Llama-3.1-8B's layer in AWQ. It runs on the simulator.

It fails if a count is over its limit.
"""

import argparse
import ctypes
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.gpu.steps import Workload, start
from bench.markdown_table import markdown_table
from bench.models.llama import LLAMA_8B

Counters = dict[str, Any]
MAX_LAUNCHES = 16
# An H100 can issue about 41 in the time that it takes to read 16 x 16 weights of 4 bits.
MAX_INSTRUCTIONS = 35

WORKLOADS = [
    Workload("decode", 1, 0, 2),
    Workload("decode with an adapter", 1, 1, 2),
    Workload("decode of 8 with 8 adapters", 8, 8, 2),
    Workload("prefill of 64 with an adapter", 1, 1, 1, prompt_length=64),
]


@dataclass(frozen=True)
class Count:
    name: str
    case: str
    value: float
    limit: float


def count_spills(build: Path) -> Iterator[Count]:
    """From what ptxas said when it assembled the kernels."""
    pattern = r"entry function '\w+' for '(sm_\w+)'.*?(\d+) bytes spill stores"
    spilled = defaultdict(list)
    for log in build.glob("fatbins/*.log"):
        if num_serialized := log.read_text().count("instructions are serialized"):
            yield Count("Kernels whose wgmma is serialized", log.stem, num_serialized, 0)
        for architecture, size in re.findall(pattern, log.read_text(), re.DOTALL):
            spilled[architecture].append(int(size))
    if not spilled:
        sys.exit(f"error: {build} has no assembled kernels. Name a build that nvcc took part in.")
    for architecture, sizes in sorted(spilled.items()):
        yield Count("Bytes spilled", f"{len(sizes)} kernels for {architecture}", sum(sizes), 0)


def run_workloads(models: Path, num_layers: int) -> Iterator[Counters]:
    llm, adapters = start(models, LLAMA_8B.cut(num_layers), max_model_len=1024)
    simulator = ctypes.CDLL("libcuda.so.1")
    simulator.graft_sim_report.restype = ctypes.c_char_p
    for work in WORKLOADS:
        simulator.graft_sim_reset_counters(1)
        work.run(llm, adapters)
        yield json.loads(simulator.graft_sim_report())


def launches_of(counters: Counters) -> int:
    return int(counters["launches"] + counters["graph_kernels"])


def count_work(work: Workload, one_layer: Counters, two_layers: Counters) -> Iterator[Count]:
    yield Count("Host syncs a step", work.name, two_layers["host_syncs"] / work.num_steps, 1)
    launches = (launches_of(two_layers) - launches_of(one_layer)) / work.num_steps
    yield Count("Launches a layer", work.name, launches, MAX_LAUNCHES)

    kernels = two_layers["kernels"]
    loops = [kernel["main_loop"] for kernel in kernels.values() if kernel["mma"]]
    for name, key in (("Bank conflicts", "bank_conflicts"), ("Excess sectors", "excess_sectors")):
        yield Count(f"{name} in main loops", work.name, sum(loop[key] for loop in loops), 0)
    if work.prompt_length == 1:
        # In a tile of 8 tokens, each mma takes one tile of weights.
        (loop,) = (kernels[name]["main_loop"] for name in kernels if name.startswith("matmul_"))
        each = loop["instructions"] / loop["mma"]
        yield Count("Instructions a weight tile", work.name, each, MAX_INSTRUCTIONS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    arguments = parser.parse_args()
    counts = list(count_spills(arguments.build))
    one_layer, two_layers = (list(run_workloads(arguments.models, layers)) for layers in (1, 2))
    for each in zip(WORKLOADS, one_layer, two_layers, strict=True):
        counts += count_work(*each)
    counts.sort(key=lambda count: count.name)
    rows = [[each.name, each.case, f"{each.value:.4g}", str(each.limit)] for each in counts]
    print(markdown_table(["Count", "Of", "Value", "Limit"], rows))
    missed = [count for count in counts if count.value > count.limit]
    for count in missed:
        print(f"error: over its limit: {count}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
