import signal
import socket

import httpx
import pytest
from support import (
    ADAPTERS,
    LLAMA,
    LOOPBACK,
    PATIENCE_SECONDS,
    edited_copy,
    run_graft,
    serve_process,
    stream_events,
)

import graft


def assert_refused(result, *words):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = result.stderr.split("graft: error: ")[1:]
    assert all(word in message for word in words), message


def test_version():
    assert run_graft("--version").stdout == f"{graft.__version__}\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--enable-auto-tool-choice"], ["--tool-call-parser"]),
        (["--max-model-len", "lots"], ["--max-model-len", "'lots'"]),
        (["--max-model-len", "1M"], ["1024"]),
        (["--dtype", "int3"], ["dtype", "int3"]),
        (["-q", "awq"], ["awq"]),
        (["--chat-template", "missing.jinja"], ["missing.jinja"]),
        (["--lora-modules", "nopath"], ["NAME=PATH"]),
        (["--lora-modules", "a=x", "a=y"], ["'a' names two"]),
        (["--lora-modules", "a=./missing"], ["'a'", "./missing"]),
        (["--lora-modules", f"a={LLAMA}"], ["adapter_config.json"]),
        (["--lora-modules", f"a={ADAPTERS / 'qwen2-r4'}"], ["'a'", "_proj"]),
        (
            ["--max-lora-rank", "16", "--lora-modules", f"a={ADAPTERS / 'llama-r64'}"],
            ["rank 64", "--max-lora-rank"],
        ),
    ],
)
def test_a_bad_flag_stops_start_up(flags, words):
    assert_refused(run_graft("serve", LLAMA, *LOOPBACK, *flags), *words)


def test_a_bad_model_stops_start_up(tmp_path):
    assert_refused(run_graft("serve", *LOOPBACK), "name a model")
    assert_refused(run_graft("serve", tmp_path / "typo", *LOOPBACK), "typo", "no such folder")
    assert_refused(run_graft("serve", LLAMA / "config.json", *LOOPBACK), "is a file")
    cut = {"model.safetensors": (LLAMA / "model.safetensors").read_bytes()[:-100]}
    result = run_graft("serve", edited_copy(LLAMA, tmp_path, cut), *LOOPBACK)
    assert_refused(result, "model.safetensors")


def test_a_busy_port_is_found_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = run_graft("serve", tmp_path, "--host", "127.0.0.1", "--port", port)
    assert_refused(result, str(port), "--port")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_and_its_streams(number):
    flags = [
        "--enforce-eager",
        "--shutdown-timeout=0",
        "--max-num-seqs",
        "1",
        "--lora-modules",
        f"a={ADAPTERS / 'llama-r8'}",
    ]
    body = {"model": "a", "prompt": "a", "n": 500, "max_tokens": 1000, "ignore_eos": True}
    with serve_process(LLAMA, *flags) as (process, url, log), httpx.Client(trust_env=False) as http:
        with http.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}) as response:
            process.send_signal(number)
            events = stream_events(response.read().decode())
        assert process.wait(PATIENCE_SECONDS) == 0
        assert process.stderr.read() == ""
    assert events[-1]["error"]["code"] == 503
    assert "no effect in graft: enforce_eager" in log
