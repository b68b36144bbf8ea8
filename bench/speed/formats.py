"""Measures each format's memory, decode and prefill, beside the machine's limit and llama.cpp."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.markdown_table import markdown_table
from bench.models.layouts import LAYOUTS
from graft import _core

PROMPT_LENGTH = 512
DECODE_STEPS = 24
PEER_TYPES = {4: "Q4_K_M", 8: "Q8_0"}
HEADER = [
    "Format",
    "Load, s",
    "Memory / disk, one layer",
    "Memory / disk, model",
    "Decode, tok/s",
    "Share of bandwidth",
    "Prefill 512, tok/s",
    "Prefill / llama.cpp",
]


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    peer_prefill: dict[int, float]  # tokens per second, by bits


def measure_bandwidth(num_threads: int) -> float:
    options = _core.EngineOptions()
    options.num_threads = num_threads
    return _core.measure_limits(options).read_bytes


def measure_peer(arguments: argparse.Namespace, bits: int) -> float:
    model = (arguments.gguf or arguments.models.parent) / f"{PEER_TYPES[bits]}.gguf"
    words = [arguments.peer / "llama-bench", "-m", model, "-t", arguments.num_threads]
    words += ["-p", PROMPT_LENGTH, "-n", 0, "-r", arguments.rounds, "-fa", "off", "-o", "json"]
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"error: llama-bench failed on {model}:\n{result.stderr[-2000:]}")
    return float(median(json.loads(result.stdout)[0]["samples_ts"]))


def load(folder: Path, num_threads: int) -> _core.Engine:
    options = _core.EngineOptions()
    options.model, options.num_threads = folder, num_threads
    options.max_model_len, options.enable_prefix_caching = PROMPT_LENGTH + 1, False
    return _core.Engine(options)


def growth(engine: _core.Engine, folder: Path) -> float:
    return engine.info.weight_bytes / sum(f.stat().st_size for f in folder.glob("*.safetensors"))


def token_times(engine: _core.Engine, prompt_length: int, num_tokens: int) -> tuple[float, float]:
    """Returns the seconds to the first token and to the last."""
    sampling = _core.SamplingParams()
    sampling.max_tokens, sampling.temperature, sampling.ignore_eos = num_tokens, 0, True
    request = _core.Request()
    request.sampling = sampling
    request.prompt_token_ids = random.choices(range(engine.info.vocab_size), k=prompt_length)
    start, times = time.perf_counter(), list[float]()
    engine.submit([request])
    while len(times) < num_tokens:
        for output in engine.poll(1.0):
            if output.error:
                sys.exit(f"error: {output.error}")
            times += [time.perf_counter() - start] * len(output.token_ids)
    return times[0], times[-1]


def measure(name: str, arguments: argparse.Namespace, limits: Limits) -> list[str]:
    folder, rounds = arguments.models / name, range(arguments.rounds)
    layer_growth = growth(load(folder / "one-layer", arguments.num_threads), folder / "one-layer")
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:  # into the page cache
            while stream.read(1 << 24):
                pass
    start = time.perf_counter()
    engine = load(folder, arguments.num_threads)
    load_seconds = time.perf_counter() - start
    token_times(engine, 4, 2)
    spans = [token_times(engine, 4, 1 + DECODE_STEPS) for _ in rounds]
    decode = median(DECODE_STEPS / (last - first) for first, last in spans)
    prefill = median(PROMPT_LENGTH / token_times(engine, PROMPT_LENGTH, 1)[0] for _ in rounds)
    peer = limits.peer_prefill.get(LAYOUTS[name].bits)
    return [
        name,
        f"{load_seconds:.1f}",
        f"{layer_growth:.2f}",
        f"{growth(engine, folder):.2f}",
        f"{decode:.1f}",
        f"{decode * engine.info.weight_bytes / limits.bytes_per_second:.0%}",
        f"{prefill:.0f}",
        f"{prefill / peer:.2f}" if peer else "",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, help="the folder that bench.models.make_formats wrote")
    add("--formats", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add("--peer", type=Path, help="the folder of llama-bench")
    add("--gguf", type=Path, help="the folder of the GGUF files; by default the one above MODELS")
    add("--rounds", type=int, default=3, help="each figure is the median of this many")
    add("--num-threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.num_threads) < 1:
        parser.error("--rounds and --num-threads must be at least 1")
    for name in arguments.formats:
        if not (arguments.models / name).is_dir():
            parser.error(
                f"{arguments.models / name} is missing; run bench.models.make_formats first"
            )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    widths = sorted({LAYOUTS[name].bits for name in arguments.formats}) if arguments.peer else []
    limits = Limits(
        measure_bandwidth(arguments.num_threads),
        {bits: measure_peer(arguments, bits) for bits in widths},
    )
    rows = []
    for name in arguments.formats:
        rows.append(measure(name, arguments, limits))
        print(*rows[-1], file=sys.stderr)
    print(markdown_table(HEADER, rows))
    print(f"\n{arguments.num_threads} threads read {limits.bytes_per_second / 1e9:.1f} GB/s.")
    for bits, speed in limits.peer_prefill.items():
        print(f"llama.cpp prefills {PEER_TYPES[bits]} at {speed:.0f} tok/s.")


if __name__ == "__main__":
    main()
