"""What is timed. A workload runs once on a server and returns its figures."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from servers import BenchmarkError, Server, Setup
from shape import NUM_ADAPTERS

PROMPT_TOKENS = range(256, 12_000)  # in every shape's vocabulary
BURST_REQUESTS = 16
BURST_PROMPT = 128
BURST_OUTPUT = 64
PREFILL_PROMPT = 512
DECODE_STEPS = 64
DEPTH = 4096
DEPTH_STEPS = 32

# llama.cpp's flash attention is the faster on prompts and the slower on one deep sequence. A
# unified cache speeds up its bursts with different adapters.
BURST = Setup(BURST_REQUESTS, 256, NUM_ADAPTERS, peer_flags=("--flash-attn", "on", "--kv-unified"))
SINGLE = Setup(1, 768, peer_flags=("--flash-attn", "on"))
DEEP = Setup(1, DEPTH + 256, prefix_caching=True, peer_flags=("--flash-attn", "off"))
START = Setup(1, 256)


@dataclass(frozen=True)
class Metric:
    title: str
    unit: str


MIXED = Metric(f"{BURST_REQUESTS} requests, {NUM_ADAPTERS} adapters", "tok/s")
SHARED = Metric(f"{BURST_REQUESTS} requests, one adapter", "tok/s")
BASE = Metric(f"{BURST_REQUESTS} requests, no adapter", "tok/s")
PREFILL = Metric(f"Prefill {PREFILL_PROMPT}", "tok/s")
DECODE = Metric("Decode, one sequence", "tok/s")
DEEP_DECODE = Metric(f"Decode at depth {DEPTH}", "tok/s")
FIRST_TOKEN = Metric("Start to first token", "s")
MEMORY = Metric(f"Peak resident memory, {NUM_ADAPTERS} adapters", "MiB")
METRICS = [MIXED, SHARED, BASE, PREFILL, DECODE, DEEP_DECODE, FIRST_TOKEN, MEMORY]

Figures = dict[Metric, float]


@dataclass(frozen=True)
class Workload:
    setup: Setup
    run: Callable[[Server, random.Random], Figures]


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.choice(PROMPT_TOKENS) for _ in range(length)]


def deep_prompt() -> list[int]:
    return random_prompt(random.Random(0), DEPTH)


def warm_up(server: Server) -> None:
    """Touches every weight and adapter, and fills the deep context once for all rounds."""
    for adapter in [None, *range(server.setup.num_adapters)]:
        server.complete(random_prompt(random.Random(1), 4), 2, adapter)
    if server.setup == DEEP:
        server.complete(deep_prompt(), 1)


def burst(metric: Metric, num_adapters: int, server: Server, rng: random.Random) -> Figures:
    prompts = [random_prompt(rng, BURST_PROMPT) for _ in range(BURST_REQUESTS)]
    adapters = [i % num_adapters if num_adapters else None for i in range(BURST_REQUESTS)]
    with ThreadPoolExecutor(BURST_REQUESTS) as pool:
        replies = list(pool.map(server.complete, prompts, [BURST_OUTPUT] * len(prompts), adapters))
    seconds = max(reply.last_token for reply in replies) - min(reply.sent for reply in replies)
    return {metric: BURST_REQUESTS * BURST_OUTPUT / seconds}


def mixed_burst(server: Server, rng: random.Random) -> Figures:
    return burst(MIXED, NUM_ADAPTERS, server, rng) | {MEMORY: server.peak_memory_mib()}


def prefill(server: Server, rng: random.Random) -> Figures:
    reply = server.complete(random_prompt(rng, PREFILL_PROMPT), 1)
    return {PREFILL: PREFILL_PROMPT / (reply.last_token - reply.sent)}


def decode(server: Server, rng: random.Random) -> Figures:
    reply = server.complete(random_prompt(rng, 4), 1 + DECODE_STEPS)
    return {DECODE: DECODE_STEPS / (reply.last_token - reply.first_token)}


def deep_decode(server: Server, _: random.Random) -> Figures:
    reply = server.complete(deep_prompt(), 1 + DEPTH_STEPS)
    if reply.num_cached_tokens < DEPTH // 2:
        raise BenchmarkError(f"only {reply.num_cached_tokens} of {DEPTH} tokens were cached")
    return {DEEP_DECODE: DEPTH_STEPS / (reply.last_token - reply.first_token)}


def first_token(server: Server, _: random.Random) -> Figures:
    # The prompt is text, so the tokenizer has to be ready too.
    return {FIRST_TOKEN: server.complete(" banana", 1).last_token - server.started}


WORKLOADS = {
    "mixed": Workload(BURST, mixed_burst),
    "shared": Workload(BURST, partial(burst, SHARED, 1)),
    "base": Workload(BURST, partial(burst, BASE, 0)),
    "prefill": Workload(SINGLE, prefill),
    "decode": Workload(SINGLE, decode),
    "depth": Workload(DEEP, deep_decode),
    "start": Workload(START, first_token),
}
