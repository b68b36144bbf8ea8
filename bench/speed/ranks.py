"""Measures two ranks, or two replicas, against one process."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench.models.llama import LLAMA_8B, NUM_ADAPTERS
from bench.models.repeated import checkpoint
from graft.base.files import Json
from graft.commands.bench import processes
from graft.commands.bench.servers import Graft, Server, Setup, adapter_name, serve
from graft.commands.bench.workloads import WORKLOADS, Sizes, random_prompt, warm_up

HOSTFILE = os.environ.get("HOSTFILE")  # set by namespaces.sh
HOSTS = ["--hostfile", HOSTFILE] if HOSTFILE else []
RANKS = ["--tensor-parallel-size", "2", *HOSTS]
REPLICAS = ["--data-parallel-size", "2", *HOSTS]


def graft(model: Path, num_threads: int, flags: list[str]) -> Graft:
    adapters = [model.parent / adapter_name(index) for index in range(NUM_ADAPTERS)]
    return Graft(model, ["--num-threads", num_threads, *flags], adapters)


@contextmanager
def on_every_cpu() -> Iterator[None]:
    """Programs started meanwhile get the CPUs of both of namespaces.sh's hosts."""
    own = os.sched_getaffinity(0)
    if HOSTFILE:
        os.sched_setaffinity(0, range(int(os.environ["NUM_CPUS"])))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


@contextmanager
def serve_both(model: Path, flags: list[str], setup: Setup) -> Iterator[list[Server]]:
    """One process of two threads, and two of one thread each, warmed up."""
    with ExitStack() as stack:
        with on_every_cpu():
            servers = [stack.enter_context(serve(graft(model, 2, []), setup))]
        servers.append(stack.enter_context(serve(graft(model, 1, flags), setup)))
        for server in servers:
            warm_up(server)
        yield servers


def print_header(other: str) -> None:
    print(f"| Workload | One process | {other} | Ratio | Range of ratios |\n|---|---|---|---|---|")


def print_row(servers: list[Server], name: str, sizes: Sizes, rounds: int) -> None:
    workload = WORKLOADS[name]
    runs = [
        [workload.run(server, sizes, random.Random(i))[name] for server in servers]
        for i in range(rounds)
    ]
    one, two = map(statistics.median, zip(*runs, strict=True))
    ratios = [split / alone for alone, split in runs]
    print(
        f"| {workload.title(sizes)} ({workload.unit}) | {one:.3g} | {two:.3g} "
        f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
        flush=True,
    )


def speed(model: Path, rounds: int, workloads: list[str]) -> None:
    print_header("Two ranks")
    for name in workloads:
        with serve_both(model, RANKS, WORKLOADS[name].setup(Sizes())) as servers:
            print_row(servers, name, Sizes(), rounds)


def top_logprobs(server: Server, body: Json) -> list[Json]:
    parts = (event["choices"][0]["logprobs"] for _, event in server.stream(body))
    return [top for part in parts for top in part["top_logprobs"]]


def replicas(model: Path, rounds: int, sizes: Sizes) -> None:
    print_header("Two replicas")
    with serve_both(model, REPLICAS, WORKLOADS["mixed"].setup(sizes)) as servers:
        with servers[1].connect() as connection:  # graft also starts if a replica does not
            connection.request("GET", "/health")
            if json.loads(connection.getresponse().read() or "{}") != {"replicas": 2, "lost": []}:
                sys.exit("Two replicas did not start. Run graft serve to see its warning.")
        print_row(servers, "mixed", sizes, rounds)
        rng = random.Random(rounds)
        common = {"max_tokens": min(4, sizes.burst_output), "ignore_eos": True, "logprobs": 5}
        bodies = [
            common
            | {"model": adapter_name(i % NUM_ADAPTERS), "seed": i, "stream": True}
            | {"prompt": random_prompt(rng, min(8, sizes.burst_prompt))}
            for i in range(sizes.burst_requests)
        ]
        with ThreadPoolExecutor(len(bodies)) as pool:
            alone, split = (list(pool.map(partial(top_logprobs, one), bodies)) for one in servers)
    print(f"They give one process's logprobs for all {len(bodies)} requests: {alone == split}")
    if alone != split:
        sys.exit(1)


def cable_bytes() -> int:
    """Both directions. 0 outside namespaces.sh."""
    return sum(int(f.read_text()) for f in Path("/sys/class/net").glob("cable/statistics/?x_bytes"))


def traffic(model: Path) -> None:
    from graft import _core
    from graft.args.engine import EngineArgs
    from graft.runtime.loading import load_model

    steps, prompt = 32, random_prompt(random.Random(0), 4)
    arguments = EngineArgs(model, max_model_len=256, tensor_parallel_size=2, hostfile=HOSTFILE)
    engine = load_model(arguments).engine

    def totals_after(num_tokens: int) -> list[int]:
        request = _core.Request()
        request.prompt_token_ids = prompt
        request.sampling.max_tokens, request.sampling.ignore_eos = num_tokens, True
        engine.submit([request])
        while not any(output.finish_reason for output in engine.poll(1.0)):
            pass
        return [engine.stats().num_gathers, engine.stats().num_gathered_bytes, cable_bytes()]

    # The third request does what the second does, and then `steps` steps of one token.
    totals = zip(totals_after(1), totals_after(1), totals_after(1 + steps), strict=True)
    gathers, gathered, on_cable = ((c - b - (b - a)) / steps for a, b, c in totals)
    print(f"For each decoded token: {gathers:.0f} gathers of {gathered / 1e6:.2f} MB in all.")
    if not HOSTFILE:
        return
    print(f"The cable carried {on_cable / 1e6:.2f} MB.")
    engine.stop()
    body = {
        "prompt": prompt * 8,
        "temperature": 0,
        "logprobs": 5,
        "stream": True,
        "model": "lora-0",
    }
    replies = []
    for flags in ([], RANKS):
        with serve(graft(model, 1, flags), Setup(1, 256, 1)) as server:
            replies.append(top_logprobs(server, body))
    alone, split = replies
    print(f"A server over it gives one process's logprobs, all {len(alone)}: {alone == split}")


def peaks_mib(pid: int) -> dict[str, int]:
    """Of a process and all under it, by name and pid."""
    peaks = {}
    for member in processes.family(pid):
        status = Path(f"/proc/{member}/status").read_text()
        peaks[f"{status.split()[1]} {member}"] = int(status.split("VmHWM:")[1].split()[0]) // 1024
    return peaks


def memory(models: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = checkpoint(models or Path(scratch), LLAMA_8B)
        for title, threads, flags in (("One process", 2, []), ("Two ranks", 1, RANKS)):
            with serve(graft(model, threads, flags), Setup(1, 768)) as server:
                server.complete(random_prompt(random.Random(0), 64), 4)
                print(f"{title}, peak resident MiB: {peaks_mib(server.process.pid)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "traffic", "memory", "replicas"])
    parser.add_argument(
        "models", type=Path, nargs="?", help="the folder that bench.models.make wrote"
    )
    parser.add_argument("--rounds", type=int, default=5)
    choices = ["mixed", "prefill", "decode"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    parser.add_argument("--prompt", type=int, default=Sizes.burst_prompt, help="for replicas")
    parser.add_argument("--output", type=int, default=Sizes.burst_output, help="for replicas")
    arguments = parser.parse_args()
    if arguments.what == "memory":
        return memory(arguments.models)
    if arguments.models is None:
        parser.error(f"{arguments.what} needs the models")
    model = arguments.models.resolve() / "awq"
    if arguments.what == "traffic":
        return traffic(model)
    if arguments.what == "replicas":
        sizes = Sizes(
            burst_requests=32, burst_prompt=arguments.prompt, burst_output=arguments.output
        )
        return replicas(model, arguments.rounds, sizes)
    return speed(model, arguments.rounds, arguments.workloads)


if __name__ == "__main__":
    main()
