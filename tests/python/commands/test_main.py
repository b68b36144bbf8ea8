import json
import os
import re
import signal
import socket
import ssl
import sys

import httpx
import pytest
import trustme
from support import (
    ADAPTERS,
    ENDLESS,
    GRAFT,
    LLAMA,
    LOOPBACK,
    PATIENCE_SECONDS,
    edited_copy,
    read_json,
    run_graft,
    serve_process,
    server_process,
    stream_events,
    wait_until,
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
        (["--ssl-certfile", "missing.pem"], ["missing.pem", "--ssl-keyfile"]),
        (["--max-model-len", "1M"], ["1024"]),
        (["--dtype", "int3"], ["dtype", "int3"]),
        (["-q", "awq"], ["awq"]),
        (["--chat-template", "missing.jinja"], ["missing.jinja"]),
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


@pytest.mark.parametrize(("number", "timeout"), [(signal.SIGINT, "600"), (signal.SIGTERM, "0")])
def test_a_signal_ends_the_server_and_its_streams(number, timeout):
    flags = [
        "--trust-remote-code",
        f"--shutdown-timeout={timeout}",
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
    assert "no effect in graft: trust_remote_code" in log


def test_sigterm_lets_open_requests_finish_until_a_second_one():
    flags = ["--max-num-seqs", "2", "--shutdown-timeout", "600"]
    with serve_process(LLAMA, *flags) as (process, url, _):
        http = httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS)

        def stream(**fields):
            return http.stream("POST", "/v1/completions", json=ENDLESS | fields | {"stream": True})

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex((http.base_url.host, http.base_url.port)) != 0

        with http, stream(n=8, max_tokens=100) as short, stream() as endless:
            process.send_signal(signal.SIGTERM)
            wait_until(refuses_connections)
            ends = [e["choices"][0]["finish_reason"] for e in stream_events(short.read().decode())]
            assert ends.count("length") == 8
            assert "Waiting up to 600 s" in process.stderr.readline()
            process.send_signal(signal.SIGTERM)
            assert stream_events(endless.read().decode())[-1]["error"]["code"] == 503
        assert process.wait(PATIENCE_SECONDS) == 0


def test_the_module_form_with_tls_and_settings_from_the_environment(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust := ssl.create_default_context())
    command = [sys.executable, "-m", "graft.entrypoints.openai.api_server", "--model", LLAMA]
    environment = {
        "VLLM_API_KEY": "secret\n",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "0.015625",
        "VLLM_CPU_OMP_THREADS_BIND": str(min(os.sched_getaffinity(0))),
    }
    with (
        server_process([*command, *LOOPBACK, "--ssl-certfile", pem], environment) as (_, url, log),
        httpx.Client(base_url=url, verify=trust, trust_env=False) as http,
    ):
        assert url.startswith("https://")
        assert http.get("/server_info").status_code == 401
        info = http.get("/server_info", headers={"Authorization": "Bearer secret"}).json()
        assert f'kv_cache_memory_bytes="{2**24}"' in http.get("/metrics").text
    assert info["vllm_config"]["ssl_certfile"] == str(pem)
    assert "secret" not in log + json.dumps(info)


def test_a_unix_socket_replaces_a_stale_one_and_is_removed(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serve_process(LLAMA, "--uds", path) as (process, _, _):
        assert_refused(run_graft("serve", LLAMA, "--uds", path), str(path), "another --uds")
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as http:
            assert http.get("http://localhost/health").status_code == 200
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert not path.exists()


def test_a_bare_graft_prints_help():
    done = run_graft()
    assert done.returncode == 0
    assert "run-batch" in done.stdout


def test_check_takes_the_model_that_an_adapter_names(tmp_path):
    source = ADAPTERS / "llama-r8"
    config = read_json(source / "adapter_config.json") | {"base_model_name_or_path": str(LLAMA)}
    adapter = edited_copy(source, tmp_path / "mine", {"adapter_config.json": config})
    report = json.loads(run_graft("check", "--static", "--json", adapter).stdout)
    assert (report["model"], report["adapters"][0]["rank"]) == (str(LLAMA), 8)


def test_the_start_is_summed_up_and_chosen_paths_stay_out_of_the_log():
    command = [*GRAFT, "serve", LLAMA, *LOOPBACK, "--disable-access-log-for-endpoints=/health,/a"]
    with server_process(command, {}) as (process, url, log):
        for path in ("/health?probe=1", "/version"):
            httpx.get(url + path, trust_env=False)
        assert "/version" in process.stderr.readline()
    assert re.search(r"graft \S+ loaded the model in .* s: device cpu, .* up to 1024 tokens", log)
