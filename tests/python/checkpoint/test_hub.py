"""huggingface_hub reads its environment once, so each case runs in a process of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from stub_hub import TOKEN, StubHub, files_of
from support import ADAPTERS, LLAMA, LOOPBACK, MODELS, reference_cases, run_graft, serve_process

UNNEEDED = ["README.md", "pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors"]
UNNEEDED += ["modeling.py", "tokenization.py"]
DUPLICATES = ["consolidated.safetensors", "vocab.json", "merges.txt", "adapter_model.bin"]
CLUTTER = dict.fromkeys(UNNEEDED + DUPLICATES, b"never read")
WITH_IMAGES = files_of(MODELS / "gemma4") | {
    name: name.encode()
    for name in ("preprocessor_config.json", "chat_template.json", "chat_template.jinja")
}


@pytest.fixture
def hub():
    repos = {
        "gated/llama": {"main": CLUTTER | files_of(LLAMA)},
        "gated/adapter": {"main": CLUTTER | files_of(ADAPTERS / "llama-r8")},
        "open/sharded": {"main": CLUTTER, "v2": CLUTTER | files_of(MODELS / "qwen2")},
        "open/vision": {"main": CLUTTER | WITH_IMAGES},
    }
    with StubHub(repos) as stub:
        yield stub


@pytest.fixture
def environment(hub, tmp_path):
    return hub.environment(tmp_path)


def test_downloads_what_is_needed_with_a_token_then_works_offline(hub, environment):
    case = next(case for case in reference_cases("llama") if case["adapter"] == "llama-r8")
    body = {"model": "a", "prompt": case["prompt"], "temperature": 0, "max_tokens": 8}

    def answer(**variables):
        flags = ["--lora-modules", "a=gated/adapter"]
        with serve_process("gated/llama", *flags, **environment | variables) as (_, url, _):
            reply = httpx.post(
                f"{url}/v1/completions", json=body | {"return_token_ids": True}, trust_env=False
            )
        return reply.json()["choices"][0]["token_ids"]

    assert answer(HF_TOKEN=TOKEN) == case["greedy"]
    assert sorted(hub.downloads) == sorted([*files_of(LLAMA), *files_of(ADAPTERS / "llama-r8")])
    hub.paths.clear()
    assert answer(HF_HUB_OFFLINE="1") == case["greedy"]
    assert hub.paths == []


def test_a_revision_of_a_sharded_model_goes_to_the_download_dir(hub, environment, tmp_path):
    flags = ["--revision", "v2", "--download-dir", str(tmp_path / "own")]
    with serve_process("open/sharded", *flags, **environment):
        assert sorted(hub.downloads) == sorted(files_of(MODELS / "qwen2"))
    assert len(list(tmp_path.glob("own/*/snapshots/*/*.safetensors"))) == 3


def test_processors_and_templates_are_fetched_and_a_size_is_known_before(hub, environment):
    code = (
        "from graft.checkpoint.hub import Hub; hub, name = Hub(), 'open/vision';"
        "print(hub.snapshot(name).size('model.safetensors'));"
        "hub.model(name); hub.tokenizer(name)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    assert int(printed) == len(WITH_IMAGES["model.safetensors"])
    assert sorted(hub.downloads) == sorted(WITH_IMAGES)


@pytest.mark.parametrize(
    ("words", "variables", "remedy"),
    [
        (["gated/llama"], {}, "is gated. Accept its terms"),
        (["open/typo"], {}, "no repository of that name"),
        (["open/sharded", "--revision", "v9"], {}, "no revision 'v9'"),
        (["open/sharded"], {"HF_HUB_OFFLINE": "1"}, "unset HF_HUB_OFFLINE"),
    ],
)
def test_a_failed_download_gives_the_remedy(words, variables, remedy, environment):
    result = run_graft("serve", *words, *LOOPBACK, **environment | variables)
    assert result.returncode == 1
    assert remedy in result.stderr
    assert "Traceback" not in result.stderr


def test_no_network(environment):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        result = run_graft("serve", "open/x", *LOOPBACK, **environment | {"HF_ENDPOINT": endpoint})
    assert result.returncode == 1
    assert f"could not be downloaded from {endpoint}" in result.stderr


def test_a_cache_without_the_optional_files_works_offline_and_shows_no_bars(hub, environment):
    side_file = {"quantize_config.json": b"{}"}
    hub.repos["open/gptq"] = {"main": files_of(MODELS / "llama-gptq") | side_file}
    with serve_process("open/gptq", **environment):
        (path,) = Path(environment["HF_HUB_CACHE"]).rglob("snapshots/*/quantize_config.json")
    path.unlink()
    with serve_process("open/gptq", **environment | {"HF_HUB_OFFLINE": "1"}):
        pass
    with serve_process("open/gptq", **environment) as (_, _, log):
        assert "%|" not in log
