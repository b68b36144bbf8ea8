"""Times embeddings through the server against ONNX Runtime, OpenVINO and sentence-transformers."""

import argparse
import base64
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bench.markdown_table import markdown_table
from bench.peers.openvino_model import NO_TELEMETRY
from bench.quality.accuracy import prose
from graft.checkpoint.hub import Hub
from graft.commands.bench.adapters import write_adapter
from graft.commands.bench.processes import unwind_on_signals
from graft.commands.bench.servers import BenchmarkError, Graft, Server, Setup, adapter_name, serve

Floats = NDArray[np.float32]
Run = Callable[[], tuple[float, Floats]]  # gives the seconds and the embeddings

# Each model's name on the Hub, and the number of texts.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 512),
    "bert-base": ("google-bert/bert-base-uncased", 96),
}
MIN_TOKENS, MAX_TOKENS = 8, 250
NUM_REQUESTS = 8  # all sent at once, each for one adapter if there are any
RANK = 16
REFERENCE = "sentence-transformers"
PEERS = [REFERENCE, "onnxruntime:float32", "openvino:float32"]
PEERS += ["onnxruntime:int8", "openvino:int8", "openvino:int8-static"]
GRAFT_FLAGS = {
    "graft": [],
    "graft:float32": ["--no-int8-rounding"],
    "graft:int8": ["--quantization", "int8"],
}
WITH_ADAPTERS = f" with {NUM_REQUESTS} adapters"
COMPARISONS = [
    ("graft", REFERENCE),
    *((own, peer) for own in ("graft", "graft:float32") for peer in PEERS if "float32" in peer),
    *(("graft:int8", peer) for peer in PEERS if "int8" in peer),
    *((own + WITH_ADAPTERS, own) for own in ("graft", "graft:int8")),
]


def mixed_texts(model: Path, count: int) -> list[str]:
    """Passages of English whose lengths in tokens are log-uniform."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_truncation()
    text = prose()
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.geomspace(MIN_TOKENS, MAX_TOKENS, count)).astype(int)
    starts = rng.integers(len(offsets) - MAX_TOKENS, size=count)
    return [
        text[offsets[at][0] : offsets[at + n][0]] for at, n in zip(starts, lengths, strict=True)
    ]


def write_adapters(model: Path, folder: Path) -> list[Path]:
    """Random ones, on all six linear layers of each block."""
    config = json.loads((model / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    shapes["attention.output.dense"] = (width, width)
    shapes |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Floats:
        return rng.standard_normal(shape, dtype=np.float32) / np.float32(100)

    folders = [folder / adapter_name(index) for index in range(NUM_REQUESTS)]
    for each in folders:
        factors = (
            (f"encoder.layer.{layer}.{name}", draw(RANK, inputs), draw(outputs, RANK))
            for layer in range(config["num_hidden_layers"])
            for name, (outputs, inputs) in shapes.items()
        )
        write_adapter(each, factors, "FEATURE_EXTRACTION", np.float32)
    return folders


def embed_through(server: Server, texts: list[str], has_adapters: bool) -> tuple[float, Floats]:
    def send(index: int) -> list[Floats]:
        share = texts[len(texts) * index // NUM_REQUESTS : len(texts) * (index + 1) // NUM_REQUESTS]
        body = {"input": share, "encoding_format": "base64"}
        body |= server.program.request_fields(server.setup, index if has_adapters else None)
        with server.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/embeddings", json.dumps(body), headers)
            reply = json.load(connection.getresponse())
        if "data" not in reply:
            raise BenchmarkError(str(reply))
        return [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in reply["data"]]

    started = time.perf_counter()
    with ThreadPoolExecutor(NUM_REQUESTS) as pool:
        embeddings = np.concatenate(list(pool.map(send, range(NUM_REQUESTS))))
    return time.perf_counter() - started, embeddings


@contextmanager
def start_peer(python: Path, peer: str, model: Path, folder: Path) -> Iterator[Run]:
    out = folder / "embeddings.npy"
    words = ["-m", "bench.peers.encoder_peer", peer, model, folder / "texts.json", folder, out]
    with subprocess.Popen(
        [python, *map(str, words)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | NO_TELEMETRY,
    ) as process:

        def answer() -> str:
            assert process.stdout is not None
            if line := process.stdout.readline():
                return line.strip()
            raise BenchmarkError(f"{peer} ended with status {process.wait()}")

        def run() -> tuple[float, Floats]:
            print(file=process.stdin, flush=True)
            return float(answer()), np.load(out)

        print(f"{peer} is fastest with {answer()}", flush=True)
        yield run


def report(runs: dict[str, Run], num_texts: int, num_rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in runs}
    embeddings = {}
    for _ in range(num_rounds):
        for name, run in runs.items():
            time.sleep(0.3)  # until the previous one's threads stop spinning
            seconds, embeddings[name] = run()
            rates[name].append(num_texts / seconds)

    def cosine(name: str) -> str:
        if REFERENCE not in runs or name.endswith(WITH_ADAPTERS):
            return ""
        products = embeddings[name].astype(np.float64) * embeddings[REFERENCE]
        return f"{products.sum(axis=1).min():.6f}"

    rows = [[name, f"{median(rates[name]):.1f}", cosine(name)] for name in runs]
    print(f"\n{markdown_table(['Program', 'Texts/s', 'Least cosine'], rows)}\n")
    rows = []
    for own, other in COMPARISONS:
        if own in runs and other in runs:
            ratios = np.divide(rates[own], rates[other])
            rows.append(
                [own, other, f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
            )
    print(f"{markdown_table(['Program', 'Against', 'Ratio (range)'], rows)}\n", flush=True)


def time_model(name: str, arguments: argparse.Namespace) -> None:
    hub_name, num_texts = MODELS[name]
    Hub().tokenizer(hub_name)
    model = Hub().model(hub_name)
    folder = arguments.folder / name
    adapters = write_adapters(model, folder)
    texts = mixed_texts(model, num_texts)
    (folder / "texts.json").write_text(json.dumps(texts))
    peers = arguments.peers if arguments.peer_python else []
    if peers and not (folder / "int8-static.bin").exists():
        words = ["-m", "bench.peers.encoder_export", model, folder / "texts.json", folder]
        command = [arguments.peer_python, *map(str, words)]
        subprocess.run(command, check=True, env=os.environ | NO_TELEMETRY)

    with ExitStack() as stack:
        runs: dict[str, Run] = {}
        for label, flags in GRAFT_FLAGS.items():
            pooling = ["--runner", "pooling", "--pooler-config", '{"pooling_type": "MEAN"}']
            program = Graft(model, [*pooling, *flags, *arguments.graft_flags.split()], adapters)
            server = stack.enter_context(serve(program, Setup(num_adapters=len(adapters))))
            runs[label] = partial(embed_through, server, texts, False)
            if (label + WITH_ADAPTERS, label) in COMPARISONS:
                runs[label + WITH_ADAPTERS] = partial(embed_through, server, texts, True)
            embed_through(server, texts[:NUM_REQUESTS], True)
        for peer in peers:
            runs[peer] = stack.enter_context(start_peer(arguments.peer_python, peer, model, folder))
        report(runs, num_texts, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", type=Path, help="keeps the adapters and the peers' exports")
    add("--peer-python", type=Path, metavar="PYTHON", help="of an environment that has the peers")
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--rounds", type=int, default=5)
    add("--graft-flags", default="")
    arguments = parser.parse_args()
    unwind_on_signals()
    for name in arguments.models:
        print(f"## {name}\n", flush=True)
        time_model(name, arguments)


if __name__ == "__main__":
    main()
