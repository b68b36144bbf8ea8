"""Serves a thousand adapters from a small budget, and checks their answers."""

import argparse
import http
import json
import math
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import load_file

from bench.markdown_table import markdown_table
from bench.models.random_values import random_matrix
from bench.models.tensor_files import write_json, write_tensors
from graft import _core
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
NO_CACHE = "--no-enable-prefix-caching"
NUM_ADAPTERS = 1000
NUM_RESIDENT = 50
NUM_CLIENTS = 16
NUM_CHECKED = 500
NUM_MEMORY_SAMPLES = 10
SECONDS_BETWEEN_CHANGES = 0.05
# Each is several cache blocks long, so the prefix cache takes part.
PROMPTS = [list(range(start, start + 48)) for start in range(10, 300, 40)]
ZIPF = np.cumsum(1 / np.arange(1, NUM_ADAPTERS + 1)).tolist()


@dataclass(frozen=True)
class Answer:
    name: int
    prompt: int
    sent: float
    received: float
    choice: dict[str, Any] | None  # None if the request failed


@dataclass(frozen=True)
class Change:
    """At some time between the two, a name came to mean these weights."""

    weights: int
    sent: float
    received: float


@dataclass
class Churn:
    server: Server
    folder: Path
    deadline: float
    changes: dict[int, list[Change]] = field(default_factory=lambda: defaultdict(list))
    num_failed_changes: int = 0

    def send_requests(self, seed: int) -> list[Answer]:
        generator, answers = random.Random(seed), []
        while (sent := time.perf_counter()) < self.deadline:
            name, prompt = popular(generator), generator.randrange(len(PROMPTS))
            choice = complete(self.server, name, prompt)
            answers.append(Answer(name, prompt, sent, time.perf_counter(), choice))
        return answers

    def swap_and_unload(self) -> None:
        """A swap gives a name another's weights. After an unload, it means its own folder again."""
        generator = random.Random(-1)
        while (sent := time.perf_counter()) < self.deadline:
            name, is_swap = popular(generator), generator.random() < 0.5
            weights = generator.randrange(NUM_ADAPTERS) if is_swap else name
            body = {"lora_name": str(name), "lora_path": str(self.folder / str(weights))}
            route = "/v1/load_lora_adapter" if is_swap else "/v1/unload_lora_adapter"
            self.num_failed_changes += (
                call(self.server, route, body | {"load_inplace": True}) is None
            )
            self.changes[name].append(Change(weights, sent, time.perf_counter()))
            time.sleep(SECONDS_BETWEEN_CHANGES)

    def possible_weights(self, answer: Answer) -> set[int]:
        history = [Change(answer.name, -math.inf, -math.inf), *self.changes[answer.name]]
        ends = [change.received for change in history[1:]] + [math.inf]
        return {
            change.weights
            for change, end in zip(history, ends, strict=True)
            if change.sent <= answer.received and answer.sent <= end
        }


def popular(generator: random.Random) -> int:
    return generator.choices(range(NUM_ADAPTERS), cum_weights=ZIPF)[0]


def call(server: Server, route: str, body: dict[str, Any] | None = None) -> bytes | None:
    with server.connect() as connection:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, route, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.read() if response.status == http.HTTPStatus.OK else None


def complete(server: Server, name: int, prompt: int) -> dict[str, Any] | None:
    body = {"model": str(name), "prompt": PROMPTS[prompt], "max_tokens": 8, "ignore_eos": True}
    reply = call(server, "/v1/completions", body | {"temperature": 0, "logprobs": 2})
    return reply and json.loads(reply)["choices"][0]


def write_fleet(folder: Path) -> None:
    """Writes random adapters of the shape of a fixture's."""
    source = FIXTURES / "adapters/llama-r8"
    config = json.loads((source / "adapter_config.json").read_text())
    pattern = load_file(source / "adapter_model.safetensors")
    for index in range(NUM_ADAPTERS):
        tensors = {k: random_matrix(f"{index}/{k}", v.shape) for k, v in pattern.items()}
        (folder / str(index)).mkdir()
        write_tensors(folder / f"{index}/adapter_model.safetensors", tensors)
        write_json(folder / f"{index}/adapter_config.json", config)


def size_in_memory(model: Path, adapter: Path) -> int:
    options = _core.EngineOptions()
    options.model = model
    return _core.Engine(options).load_adapter(adapter).size_bytes


def watch_memory(server: Server, seconds: float) -> list[list[str]]:
    rows = []
    for sample in range(1, NUM_MEMORY_SAMPLES + 1):
        time.sleep(seconds / NUM_MEMORY_SAMPLES)
        resident_mib = psutil.Process(server.process.pid).memory_info().rss / 2**20
        cards = json.loads(call(server, "/v1/models") or "")["data"]
        held = sum(card.get("in_memory", False) for card in cards)
        rows.append(
            [f"{sample * seconds / NUM_MEMORY_SAMPLES:g}", f"{resident_mib:.1f}", str(held)]
        )
    return rows


def count_mismatches(program: Graft, churn: Churn, answers: list[Answer]) -> int:
    """Asks a new server with no prefix cache, one request at a time."""
    with serve(program, Setup(1, 64)) as server:
        return sum(
            answer.choice is None
            or all(
                answer.choice != complete(server, weights, answer.prompt)
                for weights in churn.possible_weights(answer)
            )
            for answer in answers
        )


def run_churn(folder: Path, seconds: float, num_threads: int) -> None:
    write_fleet(folder)
    flags = ["--lora-dir", str(folder), "--kv-cache-memory-bytes", "8M"]
    flags.append(f"--num-threads={num_threads}")
    model = FIXTURES / "models/llama"
    budget = NUM_RESIDENT * size_in_memory(model, folder / "0")
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    program = Graft(model, [*flags, "--lora-memory-bytes", str(budget)])
    setup = Setup(NUM_CLIENTS, 64, prefix_caching=True)
    with serve(program, setup) as server, ThreadPoolExecutor(NUM_CLIENTS + 1) as pool:
        churn = Churn(server, folder, time.perf_counter() + seconds)
        changer = pool.submit(churn.swap_and_unload)
        traffic = pool.map(churn.send_requests, range(NUM_CLIENTS))
        memory = watch_memory(server, seconds)
        answers = [answer for client in traffic for answer in client]
        changer.result()
    sample = random.Random(0).sample(answers, min(NUM_CHECKED, len(answers)))
    num_failed = sum(answer.choice is None for answer in answers) + churn.num_failed_changes
    num_wrong = count_mismatches(Graft(model, [*flags, NO_CACHE]), churn, sample)
    counts = {
        "Requests": len(answers),
        "Different adapters asked for": len({answer.name for answer in answers}),
        "Swaps and unloads": sum(map(len, churn.changes.values())),
        "Failed, of either": num_failed,
        "Answers compared with cold ones": len(sample),
        "Not identical": num_wrong,
    }
    print(markdown_table(["", "Count"], [[name, str(count)] for name, count in counts.items()]))
    print(f"\n{markdown_table(['Seconds', 'Resident MiB', 'Adapters in memory'], memory)}")
    if num_failed or num_wrong:
        raise BenchmarkError("some requests failed or were answered wrongly")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=50, help="how long the traffic lasts")
    parser.add_argument("--num-threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="graft-fleet-") as folder:
            run_churn(Path(folder), args.seconds, args.num_threads)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
