import gc
import re
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy
from support import (
    ADAPTERS,
    LLAMA,
    Server,
    edited_copy,
    open_request,
    read_json,
    serve_process,
    wait_until,
    wait_until_idle,
)

VOCAB_SIZE = 150_000


def test_finished_requests_and_unloaded_adapters_leave_nothing_behind(monkeypatch):
    """tests/soak watches the memory of the whole process, for longer."""
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    monkeypatch.setattr("graft.server.metrics.MAX_ADAPTERS", 2)
    with Server(LLAMA, "--kv-cache-memory-bytes", "1M") as server:

        def objects_after(indices):
            for index in indices:
                name, path = f"adapter-{index}", str(ADAPTERS / "llama-qv")
                server.http.post(
                    "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path}
                )
                body = {"model": name, "prompt": [index] * 40, "max_tokens": 2}
                server.complete(**body)
                with open_request(server.address, **body | {"max_tokens": 900}, stream=True) as cut:
                    assert cut.recv(12) == b"HTTP/1.1 200"
                server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})
            wait_until(lambda: server.http.get("/load").json()["server_load"] == 0)
            wait_until_idle(server.engine)
            gc.collect()
            return len(gc.get_objects())

        before = objects_after(range(10))
        assert objects_after(range(10, 110)) - before < 100


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    hidden = 32
    shapes = {"embed_tokens": (VOCAB_SIZE, hidden), "norm": (hidden,)}
    shapes |= {f"layers.0.{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (hidden, hidden) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{k}.weight": rng.random(v, np.float32).astype("f2") for k, v in shapes.items()
    }
    config = read_json(LLAMA / "config.json") | {"vocab_size": VOCAB_SIZE}
    config |= dict.fromkeys(["hidden_size", "intermediate_size"], hidden)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config |= {"tie_word_embeddings": True}
    files = {"config.json": config, "model.safetensors": safetensors.numpy.save(weights)}
    return edited_copy(LLAMA, tmp_path_factory.mktemp("wide"), files)


def test_the_logits_of_a_long_prompt_are_never_all_in_memory(wide_model):
    length = 1023
    with serve_process(wide_model, "--max-num-batched-tokens", "1024") as (process, url, _):

        def peak_bytes_after(size):
            body = {"prompt": [1] * size, "max_tokens": 1, "prompt_logprobs": 1}
            reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=None)
            assert len(reply.json()["choices"][0]["prompt_logprobs"]) == size
            return peak_bytes(process)

        before = peak_bytes_after(2)
        assert peak_bytes_after(length) - before < 4 * length * VOCAB_SIZE / 3


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


EVERY_ID = list(range(VOCAB_SIZE))
LONG_FIELDS = {
    "logit_bias": dict.fromkeys(EVERY_ID, 1),
    "allowed_token_ids": EVERY_ID,
    "stop_token_ids": EVERY_ID,
    "cache_salt": "a" * 2**20,
}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "a", "n": 1024, **LONG_FIELDS},
        {"prompt": ["a"] * 1024, **LONG_FIELDS},
        {"prompt": [5] * 120_000, "n": 1024},
    ],
    ids=["choices and lists", "prompts and lists", "choices and a long prompt"],
)
def test_choices_share_what_they_have_in_common(wide_model, body):
    flags = ["--max-num-seqs", "4", "--max-model-len", "131072"]
    with serve_process(wide_model, *flags, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1") as (process, url, _):
        before, address = peak_bytes(process), httpx.URL(url)
        with open_request((address.host, address.port), **body, stream=True) as client:
            assert client.recv(12) == b"HTTP/1.1 200"  # so the engine has them all
            # A copy for each choice of any one of these fields would take over 450 MB.
            assert peak_bytes(process) - before < 200e6


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_never_whole_in_memory(stream):
    body = {"prompt": [5] * 1000, "n": 30, "max_tokens": 1, "echo": True, "logprobs": 20}
    with serve_process(LLAMA) as (process, url, _):

        def size_of_reply(**fields):
            sent = body | fields | {"stream": stream}
            reply = httpx.post(f"{url}/v1/completions", json=sent, trust_env=False, timeout=None)
            return len(reply.raise_for_status().content)

        size_of_reply(n=2)
        before = peak_bytes(process)
        size = size_of_reply()
        assert peak_bytes(process) - before < size / 2
