"""Embeds texts with one peer, in this process and with no server. Runs in the peers' environment.

usage: python -m bench.peers.encoder_peer PEER MODEL TEXTS_JSON EXPORTS OUT_NPY
It finds the peer's fastest settings and prints them. Then, for each line on stdin, it embeds the
texts, saves the embeddings and prints the seconds that it took.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import local

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Floats = NDArray[np.float32]
Network = Callable[[dict[str, NDArray[np.int64]]], Floats]
Embed = Callable[[list[str]], Floats]

CORES = len(os.sched_getaffinity(0))
BATCH_SIZES = (1, 4, 16)
TUNING_SHARE = 4  # every fourth text


def onnx_runtime(file: Path, streams: int) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES // streams
    session = onnxruntime.InferenceSession(file.with_suffix(".onnx"), options)
    return lambda inputs: session.run(None, inputs)[0]


def open_vino(file: Path, streams: int) -> Network:
    import openvino

    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": CORES}
    compiled = openvino.compile_model(file.with_suffix(".xml"), "CPU", settings)
    own = local()

    def infer(inputs: dict[str, NDArray[np.int64]]) -> Floats:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return np.asarray(own.request.infer(inputs, share_outputs=True)[0])

    return infer


def embed_sorted(
    network: Network, tokenizer: Tokenizer, pool: ThreadPoolExecutor, size: int, texts: list[str]
) -> Floats:
    """Mean pooling, over padded batches of texts that are sorted by their number of tokens."""
    token_ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(ids) for ids in token_ids])

    def embed_batch(first: int) -> Floats:
        rows = [token_ids[index] for index in order[first : first + size]]
        ids = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
        mask = (ids != 0).astype(np.int64)
        hidden = network({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        return np.asarray((mask[:, None].astype(np.float32) @ hidden)[:, 0])

    sums = np.concatenate(list(pool.map(embed_batch, range(0, len(texts), size))))
    return np.asarray((sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)])


def candidates(peer: str, model: Path, exports: Path) -> dict[str, Embed]:
    """The peer under each of its settings."""
    if peer == "sentence-transformers":
        from sentence_transformers import SentenceTransformer

        encode = SentenceTransformer(str(model), device="cpu").encode
        return {
            f"batches of {size}": partial(encode, batch_size=size, normalize_embeddings=True)
            for size in (*BATCH_SIZES[1:], 32)
        }
    runtime, _, precision = peer.partition(":")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    found: dict[str, Embed] = {}
    for streams in {1, CORES}:
        load = {"onnxruntime": onnx_runtime, "openvino": open_vino}[runtime]
        network, pool = load(exports / precision, streams), ThreadPoolExecutor(streams)
        for size in BATCH_SIZES:
            embed = partial(embed_sorted, network, tokenizer, pool, size)
            found[f"batches of {size}, {streams} at a time"] = embed
    return found


def timed(embed: Embed, texts: list[str]) -> tuple[float, Floats]:
    started = time.perf_counter()
    embeddings = embed(texts)
    return time.perf_counter() - started, embeddings


def main() -> None:
    peer, model, texts_file, exports, out = sys.argv[1:]
    texts = json.loads(Path(texts_file).read_text())
    settings = candidates(peer, Path(model), Path(exports))
    # The first pass also warms up.
    passes = [(timed(settings[name], texts[::TUNING_SHARE])[0], name) for name in 2 * [*settings]]
    best = min(passes)[1]
    embed = settings[best]
    embed(texts)  # OpenVINO compiles kernels for each new shape
    print(best, flush=True)
    for _ in sys.stdin:
        seconds, embeddings = timed(embed, texts)
        np.save(out, embeddings)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
