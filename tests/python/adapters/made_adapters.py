"""Variants of the fixtures' adapters, and what the tests of adapters ask of a server."""

import json
import os
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file
from support import ADAPTERS, LLAMA, Server, edited_copy, read_json

R8, QV, R64 = (ADAPTERS / name for name in ("llama-r8", "llama-qv", "llama-r64"))
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
# Several cache blocks long.
PROMPT = list(range(5, 105))


def base_tensor(name):
    """A bfloat16 tensor of the model, as float32."""
    data = (LLAMA / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:start])[name]
    begin, end = entry["data_offsets"]
    bits = np.frombuffer(data[start + begin : start + end], "<u2").astype("<u4") << 16
    return bits.view("<f4").reshape(entry["shape"])


def variant(folder, tensors=None, files=None, **config):
    """llama-r8 with further tensors, files and config fields."""
    config = read_json(R8 / "adapter_config.json") | config
    edited_copy(R8, folder, {"adapter_config.json": config, **(files or {})})
    if tensors:
        added = {PREFIX + name: np.ascontiguousarray(value) for name, value in tensors.items()}
        save_file(load_file(R8 / WEIGHTS) | added, folder / WEIGHTS)
    return folder


def updatable_server(*flags, model=LLAMA):
    with mock.patch.dict(os.environ, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True"):
        return Server(model, "--enable-prompt-tokens-details", *map(str, flags))


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def body_for(name):
    return {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 4, "logprobs": 3}


def ask(server, name):
    return server.http.post("/v1/completions", json=body_for(name))


def answer(server, name):
    return server.complete(**body_for(name))


def cards(server):
    listed = server.http.get("/v1/models").json()["data"]
    return {card["id"]: card for card in listed if card["parent"]}


def in_memory(server):
    return {name for name, card in cards(server).items() if card["in_memory"]}
