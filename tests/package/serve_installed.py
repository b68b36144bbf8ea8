"""Serves a quantized model with an adapter from the graft that this interpreter has installed."""

import importlib.util
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import graft

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def complete(url: str, model: str, prompt: list[int]) -> list[int]:
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    data = json.dumps(body | {"ignore_eos": True, "return_token_ids": True}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as reply:
        return json.load(reply)["choices"][0]["token_ids"]


def main() -> None:
    assert Path(graft.__file__).is_relative_to(sys.prefix), graft.__file__
    for unwanted in ("torch", "transformers"):
        assert importlib.util.find_spec(unwanted) is None, f"{unwanted} was installed"

    command = [Path(sys.prefix, "bin/graft"), "serve", FIXTURES / "models/llama-awq"]
    command += ["--host", "127.0.0.1", "--port", "0", "--served-model-name", "base"]
    command += ["--lora-modules", f"llama-r8={FIXTURES / 'adapters/llama-r8'}"]
    command += ["--lora-rebase", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if match := re.search(r" at (http://127\.0\.0\.1:\d+)$", line):
                    break
            assert match, "the server did not start"
            for case in json.loads((FIXTURES / "expected/llama-awq.json").read_text())["cases"]:
                url = f"{match[1]}/v1/completions"
                assert complete(url, case["adapter"] or "base", case["prompt"]) == case["greedy"]
        finally:
            server.terminate()
    print(f"{sys.prefix}: the answers equal transformers'")


if __name__ == "__main__":
    main()
