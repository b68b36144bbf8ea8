"""The part of the soak that times short requests while others send very large ones."""

import asyncio
import itertools
import re
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from bench.models import checkpoints
from bench.models.llama import Llama
from bench.models.vocabulary import make_vocabulary
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, serve
from tests.soak.client import Client, Json, Request

# Llama 3's vocabulary on tiny layers, so that requests can be large and steps are short.
MODEL = Llama("tiny", 2, 64, 64, head_dim=16, is_tied=True)
LONG_PROMPT_TOKENS = 16_000
SLACK_SECONDS = 0.5


Interval = tuple[float, float]


@dataclass
class Waits:
    first_tokens: list[Interval] = field(default_factory=list)
    health_checks: list[Interval] = field(default_factory=list)
    step_ends: list[float] = field(default_factory=list)
    num_answered: Counter[str] = field(default_factory=Counter)  # of the large requests, by kind
    reply_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def steps(self) -> list[Interval]:
        return list(itertools.pairwise(self.step_ends))

    def beyond_two_steps(self, wait: Interval) -> float:
        """How much longer it was than the two longest steps that ran during it."""
        during = [end - begin for begin, end in self.steps if end > wait[0] and begin < wait[1]]
        return max(0.0, wait[1] - wait[0] - sum(sorted(during)[-2:]))


def write_model(folder: Path) -> None:
    vocabulary = make_vocabulary(MODEL.vocab_size)
    checkpoints.write_checkpoint(folder, MODEL, checkpoints.FORMATS["float16"], vocabulary)


def large_requests() -> dict[str, Request]:
    every_id = list(range(MODEL.vocab_size))
    lists = {"logit_bias": dict.fromkeys(every_id, 1.5), "allowed_token_ids": every_id}
    scored = {"prompt": every_id[:1000], "echo": True, "logprobs": 20, "n": 20, "max_tokens": 1}
    bodies: dict[str, Json] = {
        "A long prompt": {"prompt": every_id[:LONG_PROMPT_TOKENS], "max_tokens": 1},
        "A prompt's logprobs": scored,
        "The same, streamed": scored | {"stream": True},
        "The output's logprobs": {"prompt": "a", "logprobs": 20, "n": 16, "max_tokens": 200},
        "Biases for many choices": {"prompt": "a", "n": 64, "max_tokens": 2, **lists},
        "Biases for many prompts": {"prompt": ["a"] * 64, "max_tokens": 2, **lists},
        "More choices than places": {"prompt": "a", "n": 200, "max_tokens": 20},
    }
    return {k: Request("/v1/completions", v | {"ignore_eos": True}) for k, v in bodies.items()}


async def time_steps(server: Server, step_ends: list[float]) -> None:
    """Each step gives the oldest running stream one token."""
    body: Json = {"prompt": [5], "max_tokens": LONG_PROMPT_TOKENS, "ignore_eos": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}

    def record(piece: bytes) -> None:
        for count in re.findall(rb'"completion_tokens":(\d+)', piece):
            step_ends.extend([time.perf_counter()] * (int(count) - len(step_ends)))

    with Client(server.port) as client:
        await client.watch(Request("/v1/completions", body).plus(stream=True), record)


async def crowd(server: Server, seconds: float) -> Waits:
    requests = {name: request.encode() for name, request in large_requests().items()}
    waits, began = Waits(num_answered=Counter(dict.fromkeys(requests, 0))), time.perf_counter()

    async def repeat(name: str) -> None:
        with Client(server.port) as client:
            while time.perf_counter() - began < seconds:
                waits.reply_bytes[name] = await client.discard(requests[name])
                waits.num_answered[name] += 1

    timer = asyncio.create_task(time_steps(server, waits.step_ends))
    await asyncio.sleep(0.1)  # so that its stream is the oldest
    large = asyncio.gather(*map(repeat, requests))

    def ask_short() -> None:
        while not large.done():
            reply = server.complete([5, 6, 7, 8, 9], 1)
            waits.first_tokens.append((reply.sent, reply.first_token))
            time.sleep(0.02)

    def ask_health() -> None:
        while not large.done():
            start = time.perf_counter()
            if not server.is_ready():
                raise BenchmarkError("/health failed")
            waits.health_checks.append((start, time.perf_counter()))
            time.sleep(0.02)

    await asyncio.gather(large, asyncio.to_thread(ask_short), asyncio.to_thread(ask_health))
    timer.cancel()
    return waits


async def measure_waits(seconds: float, num_threads: int) -> Waits:
    flags = ["--num-threads", num_threads, "--no-enable-prefix-caching"]
    flags += ["--kv-cache-memory-bytes", "1G", "--disable-uvicorn-access-log"]
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with serve(Graft(folder, flags), Setup(1, LONG_PROMPT_TOKENS + 1)) as server:
            return await crowd(server, seconds)
