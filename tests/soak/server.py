"""Serves many open streams, clients that hang up, and short requests among very large ones."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import uvloop

from bench.markdown_table import markdown_table
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, serve
from tests.soak.client import Answer, Client, Json, Request
from tests.soak.waits import SLACK_SECONDS, measure_waits

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
ADAPTERS = ("llama-r8", "llama-r64", "llama-qv", "llama-head")
NUM_CLIENTS = 64
NUM_KINDS = 200
NUM_STREAM_KINDS = 10
STREAM_TOKENS = 128
HANG_UP_SHARE = 0.1
REQUESTS_PER_SWAP = 100
NUM_MEMORY_SAMPLES = 10
# From the middle of the run to its end.
MOST_MEMORY_GROWTH = 0.02
WORDS = ("the", "sky", "blue", "why", "déjà", "海", "🙂", "1234", "\n", "graft", "of", "a")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": [1, 20, 300]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
CONSTRAINTS = ({"json": SCHEMA}, {"regex": "[a-f]{3}-[0-9]{4}"}, {"choice": ["yes", "no", "maybe"]})


@dataclass(frozen=True)
class Case:
    request: Request
    cold: Answer


@dataclass
class Tally:
    num_answered: int = 0
    num_wrong: int = 0
    num_hung_up: int = 0
    num_swaps: int = 0
    probe_seconds: list[float] = field(default_factory=list)
    resident_mib: dict[int, float] = field(default_factory=dict)  # by the requests sent so far

    def check(self, case: Case, answer: Answer) -> None:
        self.num_answered += 1
        if answer != case.cold:
            self.num_wrong += 1
            print(f"{case}\n  was answered with {answer}", file=sys.stderr)


def draw_request(rng: random.Random) -> Request:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    body: Json = {"model": rng.choice(("base", *ADAPTERS)), "max_tokens": rng.randint(1, 10)}
    body |= {"temperature": 0} if rng.random() < 0.5 else {"seed": rng.getrandbits(32)}
    if "seed" in body and rng.random() < 0.2:
        body["n"] = 2
    if rng.random() < 0.2:
        body |= {"structured_outputs": rng.choice(CONSTRAINTS), "max_tokens": 32}
    elif rng.random() < 0.2:
        body["stop"] = ["e", "th"]
    if rng.random() < 0.5:
        return Request("/v1/completions", body | {"prompt": text, "logprobs": 0})
    messages = [{"role": "user", "content": text}]
    return Request("/v1/chat/completions", body | {"messages": messages, "logprobs": True})


def long_request(seed: int) -> Request:
    body = {"model": ("base", *ADAPTERS)[seed % 5], "prompt": "why", "seed": seed, "logprobs": 0}
    return Request("/v1/completions", body | {"max_tokens": STREAM_TOKENS, "ignore_eos": True})


async def ask_one_at_a_time(server: Server, requests: list[Request]) -> list[Case]:
    with Client(server.port) as client:
        return [Case(request, await client.ask(request)) for request in requests]


async def hold_streams(server: Server, cases: list[Case], count: int, tally: Tally) -> int:
    """Gives the most streams that were between their first token and their end at one time."""
    num_open = most_open = 0

    def on_first_token() -> None:
        nonlocal num_open, most_open
        num_open += 1
        most_open = max(most_open, num_open)

    async def stream(case: Case) -> None:
        nonlocal num_open
        with Client(server.port) as client:
            tally.check(case, await client.ask(case.request.plus(stream=True), on_first_token))
        num_open -= 1

    await asyncio.gather(*(stream(cases[index % len(cases)]) for index in range(count)))
    return most_open


async def send_mixed(server: Server, cases: list[Case], count: int, tally: Tally) -> None:
    rng, numbers = random.Random(1), iter(range(1, count + 1))

    async def send_one(client: Client, number: int) -> None:
        case = rng.choice(cases)
        # A new salt makes a prompt new to the prefix cache, and leaves its answer as it was.
        salt = str(number) if rng.random() < 0.7 else None
        request = case.request.plus(stream=rng.random() < 0.5, cache_salt=salt)
        if rng.random() >= HANG_UP_SHARE:
            tally.check(case, await client.ask(request))
            return
        endless = request.plus(max_tokens=500, ignore_eos=True, stop=None)
        await client.hang_up(endless, rng.choice((0, 0.01, 0.1, 0.5)) * rng.random())
        tally.num_hung_up += 1

    async def keep_sending() -> None:
        with Client(server.port) as client:
            for number in numbers:
                if number % max(1, count // NUM_MEMORY_SAMPLES) == 0:
                    tally.resident_mib[number] = resident_mib(server)
                    print(f"{number:,} of {count:,} requests", file=sys.stderr)
                if number % REQUESTS_PER_SWAP == 0:
                    await swap(client, rng.choice(ADAPTERS))
                    tally.num_swaps += 1
                await send_one(client, number)

    await asyncio.gather(*(keep_sending() for _ in range(NUM_CLIENTS)))


async def swap(client: Client, name: str) -> None:
    """For the same files, so that the answers stay as they were."""
    path = str(FIXTURES / "adapters" / name)
    body = {"lora_name": name, "lora_path": path, "load_inplace": True}
    await client.call(Request("/v1/load_lora_adapter", body))


@contextlib.contextmanager
def probing(server: Server, tally: Tally) -> Iterator[None]:
    """From a thread, so that the clients do not delay it, and with a new connection each time."""
    is_over = threading.Event()

    def probe() -> None:
        while not is_over.wait(0.5):
            start = time.perf_counter()
            if not server.is_ready():
                raise BenchmarkError("/health failed")
            tally.probe_seconds.append(time.perf_counter() - start)

    with ThreadPoolExecutor(1) as pool:
        prober = pool.submit(probe)
        try:
            yield
        finally:
            is_over.set()
        prober.result()


async def metrics_at_rest(server: Server) -> Callable[[str], float]:
    await asyncio.sleep(2)  # for the last hang-ups to arrive
    with Client(server.port) as client:
        text = (await client.call(Request("/metrics"))).decode()
        text += f"load {json.loads(await client.call(Request('/load')))['server_load']}\n"

    def value(pattern: str) -> float:
        return float(re.findall(rf"^{pattern}\S* (\S+)$", text, re.MULTILINE)[0])

    return value


def resident_mib(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 2**20


async def soak(num_streams: int, num_requests: int, num_threads: int) -> None:
    def program(cache_size: str, num_sequences: int, *more: str) -> Graft:
        flags = ["--kv-cache-memory-bytes", cache_size, "--disable-uvicorn-access-log"]
        flags += [
            "--lora-modules",
            *(f"{name}={FIXTURES / 'adapters' / name}" for name in ADAPTERS),
        ]
        flags += ["--num-threads", str(num_threads), "--max-num-seqs", str(num_sequences)]
        return Graft(FIXTURES / "models/llama", [*flags, "--max-num-batched-tokens=256", *more])

    rng, tally = random.Random(0), Tally()
    with serve(program("8M", 2, "--no-enable-prefix-caching"), Setup(2, 1024)) as server:
        long = await ask_one_at_a_time(server, list(map(long_request, range(NUM_STREAM_KINDS))))
        mixed = await ask_one_at_a_time(server, [draw_request(rng) for _ in range(NUM_KINDS)])
    wide = program("256M", num_streams, f"--max-num-batched-tokens={4 * num_streams}")
    with serve(wide, Setup(num_streams, 1024, prefix_caching=True)) as server:
        with probing(server, tally):
            most_open = await hold_streams(server, long, num_streams, tally)
        after_streams = await metrics_at_rest(server)
    # This cache is soon full, and too small for all the clients at once.
    with serve(program("1M", NUM_CLIENTS), Setup(NUM_CLIENTS, 1024, prefix_caching=True)) as server:
        with probing(server, tally):
            await send_mixed(server, mixed, num_requests, tally)
        after_mixed = await metrics_at_rest(server)

    gauges = ("load", "vllm:num_requests_running", "vllm:num_requests_waiting")
    ends = (after_streams, after_mixed)
    num_left = sum(value(name) for value in ends for name in gauges)
    cache_in_use = max(value("vllm:kv_cache_usage_perc") for value in ends)
    figures = {
        "Streams generating at one time": most_open,
        "Answers checked": tally.num_answered,
        "Wrong answers": tally.num_wrong,
        "Clients that hung up": tally.num_hung_up,
        "Sequences aborted for them": after_mixed('vllm:request_success_total\\S*"abort"'),
        "Adapter swaps": tally.num_swaps,
        "Preemptions": after_mixed("vllm:num_preemptions_total"),
        "Requests still open at the end": num_left,
        "Share of the cache still in use": cache_in_use,
        "Slowest /health, ms": round(1000 * max(tally.probe_seconds, default=0)),
    }
    print(markdown_table(["", "Result"], [[name, f"{x:,g}"] for name, x in figures.items()]))
    memory = list(tally.resident_mib.values())
    header = ["After requests", *(f"{number:,}" for number in tally.resident_mib)]
    print("\n" + markdown_table(header, [["Resident MiB", *(f"{mib:.1f}" for mib in memory)]]))
    faults = {
        "too few streams ran together": most_open < num_streams,
        "answers were wrong": tally.num_wrong,
        "requests or blocks were left": num_left or cache_in_use,
        "memory still grew": memory[-1] > memory[(len(memory) - 1) // 2] * (1 + MOST_MEMORY_GROWTH),
    }
    if any(faults.values()):
        raise BenchmarkError("; ".join(name for name, is_found in faults.items() if is_found))


async def soak_with_large_requests(seconds: float, num_threads: int) -> None:
    waits = await measure_waits(seconds, num_threads)
    sizes = waits.reply_bytes
    rows = [[k, str(count), f"{sizes[k] / 1e6:.2f}"] for k, count in waits.num_answered.items()]
    print("\n" + markdown_table(["Large request", "Answered", "Reply, MB"], rows))
    timed = {
        "A step": waits.steps,
        "A short request's first token": waits.first_tokens,
        "/health": waits.health_checks,
    }
    seconds = {name: [end - begin for begin, end in each] for name, each in timed.items()}
    rows = [
        [name, str(len(each)), f"{statistics.median(each):.3f}", f"{max(each):.3f}"]
        for name, each in seconds.items()
    ]
    print("\n" + markdown_table(["", "Times", "Median, s", "Longest, s"], rows))
    excess = max(map(waits.beyond_two_steps, waits.first_tokens))
    print(f"\nA first token took at most {excess:.3f} s more than two steps.")
    if max(excess, *seconds["/health"]) > SLACK_SECONDS:
        raise BenchmarkError(f"a wait was over its limit of {SLACK_SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=120, help="Of large requests.")
    parser.add_argument("--threads", type=int, default=1, help="The engine's.")
    args = parser.parse_args()
    os.environ.update(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", VLLM_HTTP_TIMEOUT_KEEP_ALIVE="3600")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        uvloop.run(soak(args.streams, args.requests, args.threads))
        uvloop.run(soak_with_large_requests(args.seconds, args.threads))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
