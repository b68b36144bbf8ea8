"""Measures two ranks against one process: their speed, their traffic, or their memory."""

import argparse
import json
import math
import os
import random
import statistics
import struct
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import checkpoints
import shape
from servers import Graft, Setup, serve
from vocabulary import make_vocabulary
from workloads import SINGLE, WORKLOADS, random_prompt, warm_up

GRAFT = Path(sys.executable).with_name("graft")
HOSTFILE = os.environ.get("HOSTFILE")  # set by namespaces.sh
RANKS = ["--tensor-parallel-size", "2", *(["--hostfile", HOSTFILE] if HOSTFILE else [])]
LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "head_dim": 128,
    "tie_word_embeddings": False,
}


def speed(model: Path, rounds: int, workloads: list[str]) -> None:
    programs = [Graft(GRAFT, model, 2, []), Graft(GRAFT, model, 1, RANKS)]
    print("| Workload | One process | Two ranks | Ratio | Range of ratios |\n|---|---|---|---|---|")
    for name in workloads:
        workload = WORKLOADS[name]
        with ExitStack() as stack:
            servers = [stack.enter_context(serve(each, workload.setup)) for each in programs]
            for server in servers:
                warm_up(server)
            runs = [[workload.run(s, random.Random(i)) for s in servers] for i in range(rounds)]
        metric = next(iter(runs[0][0]))
        one, two = (statistics.median(run[side][metric] for run in runs) for side in (0, 1))
        ratios = [run[1][metric] / run[0][metric] for run in runs]
        print(
            f"| {metric.title} ({metric.unit}) | {one:.3g} | {two:.3g} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
            flush=True,
        )


def cable_bytes() -> int:
    """Both directions. 0 outside namespaces.sh."""
    return sum(int(f.read_text()) for f in Path("/sys/class/net").glob("cable/statistics/?x_bytes"))


def traffic(model: Path) -> None:
    from graft import _core
    from graft.engine_args import EngineArgs
    from graft.model import load_model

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
        with serve(Graft(GRAFT, model, 1, flags), Setup(1, 256, 1)) as server:
            parts = (event["choices"][0]["logprobs"] for _, event in server.stream(body))
            replies.append([top for part in parts for top in part["top_logprobs"]])
    alone, split = replies
    print(f"A server over it gives one process's logprobs, all {len(alone)}: {alone == split}")


def write_hollow_8b(folder: Path) -> None:
    """An AWQ checkpoint of zeros, as a sparse file. It takes the memory of a real one."""
    config = checkpoints.CONFIG | LLAMA_8B
    hidden, inner = LLAMA_8B["hidden_size"], LLAMA_8B["intermediate_size"]
    widths = {shape.HIDDEN_SIZE: hidden, shape.INTERMEDIATE_SIZE: inner, 512: 1024}
    table = [shape.VOCAB_SIZE, hidden]
    shapes = {
        f"{shape.EMBEDDING}.weight": table,
        "lm_head.weight": table,
        "model.norm.weight": [hidden],
    }
    for layer in (f"model.layers.{i}" for i in range(LLAMA_8B["num_hidden_layers"])):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{layer}.{norm}.weight"] = [hidden]
        for name, small in shape.PROJECTIONS.items():
            outputs, inputs = (widths[size] for size in small)
            groups = inputs // checkpoints.GROUP_SIZE
            shapes[f"{layer}.{name}.qweight"] = [inputs, outputs // 8]
            shapes[f"{layer}.{name}.qzeros"] = [groups, outputs // 8]
            shapes[f"{layer}.{name}.scales"] = [groups, outputs]
    header, end = {}, 0
    for name, dims in shapes.items():
        dtype, size = ("I32", 4) if name.endswith(("qweight", "qzeros")) else ("F16", 2)
        begin, end = end, end + math.prod(dims) * size
        header[name] = {"dtype": dtype, "shape": dims, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    quantization = checkpoints.FORMATS["awq"].quantization_config
    checkpoints.write_json(folder / "config.json", config | {"quantization_config": quantization})
    checkpoints.write_tokenizer(folder, make_vocabulary(shape.VOCAB_SIZE))


def peaks_mib(pid: int) -> dict[str, int]:
    """Of a process and all under it, by name and pid."""
    process = Path(f"/proc/{pid}")
    peak = int((process / "status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    peaks = {f"{(process / 'comm').read_text().strip()} {pid}": peak}
    for children in process.glob("task/*/children"):
        for child in children.read_text().split():
            peaks |= peaks_mib(int(child))
    return peaks


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_hollow_8b(Path(folder))
        for title, threads, flags in (("One process", 2, []), ("Two ranks", 1, RANKS)):
            with serve(Graft(GRAFT, Path(folder), threads, flags), SINGLE) as server:
                server.complete(random_prompt(random.Random(0), 64), 4)
                print(f"{title}, peak resident MiB: {peaks_mib(server.process.pid)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "traffic", "memory"])
    parser.add_argument("models", type=Path, nargs="?", help="the folder that make_models.py wrote")
    parser.add_argument("--rounds", type=int, default=5)
    choices = ["mixed", "prefill", "decode"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices)
    arguments = parser.parse_args()
    if arguments.what == "memory":
        return memory()
    if arguments.models is None:
        parser.error(f"{arguments.what} needs the models")
    model = arguments.models.resolve() / "awq"
    if arguments.what == "traffic":
        return traffic(model)
    return speed(model, arguments.rounds, arguments.workloads)


if __name__ == "__main__":
    main()
