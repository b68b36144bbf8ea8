import gc
import re
from pathlib import Path

import httpx
import numpy as np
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


def test_finished_requests_and_unloaded_adapters_leave_nothing_behind(monkeypatch):
    """bench/soak.py watches the memory of the whole process, for longer."""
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


def test_the_logits_of_a_long_prompt_are_never_all_in_memory(tmp_path):
    vocab_size, hidden, length = 150_000, 32, 1023
    shapes = {"embed_tokens": (vocab_size, hidden), "norm": (hidden,)}
    shapes |= {f"layers.0.{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (hidden, hidden) for name in ("gate", "up", "down")}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{k}.weight": rng.random(v, np.float32).astype("f2") for k, v in shapes.items()
    }
    config = read_json(LLAMA / "config.json") | {"vocab_size": vocab_size}
    config |= dict.fromkeys(["hidden_size", "intermediate_size"], hidden)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config |= {"tie_word_embeddings": True}
    files = {"config.json": config, "model.safetensors": safetensors.numpy.save(weights)}
    model = edited_copy(LLAMA, tmp_path, files)

    with serve_process(model, "--max-num-batched-tokens", "1024") as (process, url, _):

        def peak_bytes_after(size):
            body = {"prompt": [1] * size, "max_tokens": 1, "prompt_logprobs": 1}
            reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=None)
            assert len(reply.json()["choices"][0]["prompt_logprobs"]) == size
            status = Path(f"/proc/{process.pid}/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

        before = peak_bytes_after(2)
        assert peak_bytes_after(length) - before < 4 * length * vocab_size / 3
