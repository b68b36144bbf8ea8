"""Serves a quantized model with an adapter from the graft that this interpreter has installed."""

import importlib.util
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import graft
from graft.commands.bench.servers import Graft, Setup, serve

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, model: str, prompt: list[int]) -> list[int]:
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    data = json.dumps(body | {"ignore_eos": True, "return_token_ids": True}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with DIRECT.open(request, timeout=60) as reply:
        return json.load(reply)["choices"][0]["token_ids"]


def main() -> None:
    assert Path(graft.__file__).is_relative_to(sys.prefix), graft.__file__
    for unwanted in ("torch", "transformers"):
        assert importlib.util.find_spec(unwanted) is None, f"{unwanted} was installed"

    assert Path(graft.__file__).with_name("_core.pyi").is_file(), "the type stub is missing"
    assert importlib.import_module("graft.lora.request").LoRARequest is graft.LoRARequest
    subprocess.run([Path(sys.prefix, "bin/graft"), "--help"], check=True)  # imports every command

    flags = ["--lora-rebase=off", f"--lora-modules=llama-r8={FIXTURES / 'adapters/llama-r8'}"]
    with serve(Graft(FIXTURES / "models/llama-awq", flags), Setup()) as server:
        for path in ("/", "/docs", "/static/compare.js", "/static/common.css", "/static/icon.svg"):
            DIRECT.open(server.url + path, timeout=60).close()  # raises if the wheel lacks the file
        for case in json.loads((FIXTURES / "expected/llama-awq.json").read_text())["cases"]:
            url = f"{server.url}/v1/completions"
            assert complete(url, case["adapter"] or "base", case["prompt"]) == case["greedy"]
    print(f"{sys.prefix}: the answers equal transformers'")


if __name__ == "__main__":
    main()
