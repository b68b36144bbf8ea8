"""Measures two ranks against one process: their speed, their traffic, or their memory."""

import argparse
import os
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.models.llama import LLAMA_8B, NUM_ADAPTERS
from bench.models.repeated import checkpoint
from graft.commands.bench import processes
from graft.commands.bench.servers import Graft, Setup, adapter_name, serve
from graft.commands.bench.workloads import WORKLOADS, Sizes, random_prompt, warm_up

HOSTFILE = os.environ.get("HOSTFILE")  # set by namespaces.sh
RANKS = ["--tensor-parallel-size", "2", *(["--hostfile", HOSTFILE] if HOSTFILE else [])]


def graft(model: Path, num_threads: int, flags: list[str]) -> Graft:
    adapters = [model.parent / adapter_name(index) for index in range(NUM_ADAPTERS)]
    return Graft(model, ["--num-threads", num_threads, *flags], adapters)


def speed(model: Path, rounds: int, workloads: list[str]) -> None:
    programs, sizes = [graft(model, 2, []), graft(model, 1, RANKS)], Sizes()
    print("| Workload | One process | Two ranks | Ratio | Range of ratios |\n|---|---|---|---|---|")
    for name in workloads:
        workload = WORKLOADS[name]
        with ExitStack() as stack:
            servers = [stack.enter_context(serve(each, workload.setup(sizes))) for each in programs]
            for server in servers:
                warm_up(server)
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
            parts = (event["choices"][0]["logprobs"] for _, event in server.stream(body))
            replies.append([top for part in parts for top in part["top_logprobs"]])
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
    parser.add_argument("what", choices=["speed", "traffic", "memory"])
    parser.add_argument(
        "models", type=Path, nargs="?", help="the folder that bench.models.make wrote"
    )
    parser.add_argument("--rounds", type=int, default=5)
    choices = ["mixed", "prefill", "decode"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    arguments = parser.parse_args()
    if arguments.what == "memory":
        return memory(arguments.models)
    if arguments.models is None:
        parser.error(f"{arguments.what} needs the models")
    model = arguments.models.resolve() / "awq"
    if arguments.what == "traffic":
        return traffic(model)
    return speed(model, arguments.rounds, arguments.workloads)


if __name__ == "__main__":
    main()
