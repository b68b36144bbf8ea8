"""The benchmark's workloads. Each can run on a server and plan its minimum work for a ceiling."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import median

from graft.commands.bench.ceilings import Plan, Span
from graft.commands.bench.servers import BenchmarkError, Reply, Server, Setup
from graft.commands.screen import counted

Figures = dict[str, float]
MEMORY = "memory"
CACHED = "cached"  # the share of a classification's prompt tokens that came from the cache
MIN_CONTEXT = 32
_SHORT_PROMPT = 4


@dataclass(frozen=True)
class Sizes:
    """Lengths are in tokens."""

    num_adapters: int = 8
    burst_requests: int = 16
    burst_prompt: int = 128
    burst_output: int = 64
    classify_requests: int = 64
    instruction: int = 200
    text: int = 60
    num_logprobs: int = 20
    prefill: int = 512
    decode_steps: int = 64
    depth: int = 4096
    depth_steps: int = 32
    vocab_size: int = 12_000  # prompts are drawn from the ids below this

    def within(self, context: int) -> "Sizes":
        """Scales down the lengths of each workload that does not fit in `context` tokens."""

        def fit(**lengths: int) -> dict[str, int]:
            room, total = context - _SHORT_PROMPT - 1, sum(lengths.values())
            return {key: max(1, n * min(room, total) // total) for key, n in lengths.items()}

        steps = min(self.depth_steps, context // 2)
        return replace(
            self,
            **fit(burst_prompt=self.burst_prompt, burst_output=self.burst_output),
            **fit(instruction=self.instruction, text=self.text),
            **fit(decode_steps=self.decode_steps),
            prefill=min(self.prefill, context - 1),
            depth=min(self.depth, context - steps - 1),
            depth_steps=steps,
        )


def random_prompt(rng: random.Random, length: int, vocab_size: int = Sizes.vocab_size) -> list[int]:
    return rng.choices(range(vocab_size), k=length)


def warm_up(server: Server) -> None:
    """Touches every weight and adapter."""
    for adapter in [None, *range(server.setup.num_adapters)]:
        server.complete([0], 1, adapter)


class Workload(ABC):
    unit = "tok/s"
    needs_new_server = False  # for each round

    @abstractmethod
    def title(self, sizes: Sizes) -> str: ...

    @abstractmethod
    def setup(self, sizes: Sizes) -> Setup: ...

    @abstractmethod
    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        """Runs once. The main measurement is keyed by the workload's name."""

    def plan(self, sizes: Sizes) -> Plan | None:
        return None


def _adapters_in_turn(num_requests: int, num_adapters: int) -> list[int | None]:
    return [i % num_adapters if num_adapters else None for i in range(num_requests)]


def _adapters_title(count: int) -> str:
    return {0: "no adapter", 1: "one adapter"}.get(count, f"{count} adapters")


def _at_once(
    server: Server,
    prompts: Sequence[list[int]],
    length: int,
    num_adapters: int,
    num_logprobs: int | None = None,
) -> tuple[list[Reply], float]:
    """Returns the replies, and the seconds from the first request to the last token."""
    adapters = _adapters_in_turn(len(prompts), num_adapters)
    pool = ThreadPoolExecutor(len(prompts))
    try:
        replies = list(
            pool.map(lambda p, a: server.complete(p, length, a, num_logprobs), prompts, adapters)
        )
    finally:
        pool.shutdown(wait=False)  # after an interrupt the threads end with the server
    return replies, max(each.last_token for each in replies) - min(each.sent for each in replies)


def _decoding(adapters: Sequence[int | None], depth: int, num_steps: int) -> list[list[Span]]:
    return [[Span(at, at + 1, each) for each in adapters] for at in range(depth, depth + num_steps)]


def _decode_rate(reply: Reply, num_steps: int) -> float:
    # A tiny model can finish before its first token is sent.
    seconds = reply.last_token - reply.first_token or reply.last_token - reply.sent
    return num_steps / seconds


@dataclass(frozen=True)
class Burst(Workload):
    name: str
    most_adapters: int | None = None

    def num_adapters(self, sizes: Sizes) -> int:
        most = sizes.num_adapters if self.most_adapters is None else self.most_adapters
        return min(sizes.num_adapters, most)

    def title(self, sizes: Sizes) -> str:
        requests = counted(sizes.burst_requests, "request")
        return f"{requests}, {_adapters_title(self.num_adapters(sizes))}"

    def setup(self, sizes: Sizes) -> Setup:
        length = sizes.burst_prompt + sizes.burst_output
        return Setup(sizes.burst_requests, length, self.num_adapters(sizes))

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        count = sizes.burst_requests
        prompts = [random_prompt(rng, sizes.burst_prompt, sizes.vocab_size) for _ in range(count)]
        _, seconds = _at_once(server, prompts, sizes.burst_output, self.num_adapters(sizes))
        return {self.name: count * sizes.burst_output / seconds}

    def plan(self, sizes: Sizes) -> Plan:
        adapters = _adapters_in_turn(sizes.burst_requests, self.num_adapters(sizes))
        prompts = [Span(0, sizes.burst_prompt, each) for each in adapters]
        rest = _decoding(adapters, sizes.burst_prompt, sizes.burst_output - 1)
        return Plan(sizes.burst_requests * sizes.burst_output, [prompts, *rest])


class MixedBurst(Burst):
    needs_new_server = True  # otherwise peak memory would include earlier rounds' prompts

    def memory_title(self, sizes: Sizes) -> str:
        return f"Peak resident memory, {_adapters_title(sizes.num_adapters)}"

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        return super().run(server, sizes, rng) | {MEMORY: server.peak_memory_mib()}


class Classify(Workload):
    unit = "requests/s"

    def title(self, sizes: Sizes) -> str:
        return f"Classification, {_adapters_title(sizes.num_adapters)}"

    def setup(self, sizes: Sizes) -> Setup:
        length = sizes.instruction + sizes.text + 1
        return Setup(sizes.classify_requests, length, sizes.num_adapters, prefix_caching=True)

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        count = sizes.classify_requests
        instruction = random_prompt(rng, sizes.instruction, sizes.vocab_size)
        prompts = [
            instruction + random_prompt(rng, sizes.text, sizes.vocab_size) for _ in range(count)
        ]
        replies, seconds = _at_once(server, prompts, 1, sizes.num_adapters, sizes.num_logprobs)
        self._check(replies, sizes)
        num_cached = sum(reply.num_cached_tokens for reply in replies)
        return {"classify": count / seconds, CACHED: num_cached / sum(map(len, prompts))}

    def _check(self, replies: Sequence[Reply], sizes: Sizes) -> None:
        # Tokens that hold part of a UTF-8 character may be merged into one entry, or make the
        # server omit a reply's logprobs altogether. So check only the median count.
        usual = median(len(reply.top_logprobs) for reply in replies)
        if 2 * usual < sizes.num_logprobs:
            raise BenchmarkError(f"replies had {usual:g} of {sizes.num_logprobs} top logprobs")
        if not all(sum(map(math.exp, reply.top_logprobs)) < 1.01 for reply in replies):
            raise BenchmarkError("a reply's probabilities add up to more than 1")
        num_computed = sum(reply.num_cached_tokens < sizes.instruction // 2 for reply in replies)
        if num_computed < min(sizes.num_adapters, len(replies)):
            raise BenchmarkError("one adapter was given the cached instruction of another")

    def plan(self, sizes: Sizes) -> Plan:
        adapters = _adapters_in_turn(sizes.classify_requests, sizes.num_adapters)
        shared = [Span(0, sizes.instruction, each, is_sampled=False) for each in set(adapters)]
        texts = [Span(sizes.instruction, sizes.instruction + sizes.text, each) for each in adapters]
        return Plan(sizes.classify_requests, [shared + texts])


class Prefill(Workload):
    def title(self, sizes: Sizes) -> str:
        return f"Prefill {sizes.prefill}"

    def setup(self, sizes: Sizes) -> Setup:
        return Setup(1, sizes.prefill + 1)

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        reply = server.complete(random_prompt(rng, sizes.prefill, sizes.vocab_size), 1)
        return {"prefill": sizes.prefill / (reply.last_token - reply.sent)}

    def plan(self, sizes: Sizes) -> Plan:
        return Plan(sizes.prefill, [[Span(0, sizes.prefill)]])


class Decode(Workload):
    def title(self, sizes: Sizes) -> str:
        return "Decode, one sequence"

    def setup(self, sizes: Sizes) -> Setup:
        return Setup(1, _SHORT_PROMPT + sizes.decode_steps + 1)

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        prompt = random_prompt(rng, _SHORT_PROMPT, sizes.vocab_size)
        reply = server.complete(prompt, 1 + sizes.decode_steps)
        return {"decode": _decode_rate(reply, sizes.decode_steps)}

    def plan(self, sizes: Sizes) -> Plan:
        return Plan(sizes.decode_steps, _decoding([None], _SHORT_PROMPT, sizes.decode_steps))


class DeepDecode(Workload):
    def title(self, sizes: Sizes) -> str:
        return f"Decode at depth {sizes.depth}"

    def setup(self, sizes: Sizes) -> Setup:
        return Setup(1, sizes.depth + sizes.depth_steps + 1, prefix_caching=True)

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        # The prompt is not timed. Being the same in each round, it is computed only once.
        prompt = random_prompt(random.Random(0), sizes.depth, sizes.vocab_size)
        reply = server.complete(prompt, 1 + sizes.depth_steps)
        return {"depth": _decode_rate(reply, sizes.depth_steps)}

    def plan(self, sizes: Sizes) -> Plan:
        return Plan(sizes.depth_steps, _decoding([None], sizes.depth, sizes.depth_steps))


class Start(Workload):
    unit = "s"
    needs_new_server = True

    def title(self, sizes: Sizes) -> str:
        return "Start to first token"

    def setup(self, sizes: Sizes) -> Setup:
        return Setup(1, MIN_CONTEXT)

    def run(self, server: Server, sizes: Sizes, rng: random.Random) -> Figures:
        # The prompt is text, so the tokenizer has to be ready too.
        return {"start": server.complete(" banana", 1).last_token - server.started}


MIXED = MixedBurst("mixed")
START = Start()
WORKLOADS: dict[str, Workload] = {
    "mixed": MIXED,
    "shared": Burst("shared", 1),
    "base": Burst("base", 0),
    "classify": Classify(),
    "prefill": Prefill(),
    "decode": Decode(),
    "depth": DeepDecode(),
    "start": START,
}
