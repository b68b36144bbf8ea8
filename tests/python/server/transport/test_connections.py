import asyncio
import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from support import (
    ADAPTERS,
    ENDLESS,
    LLAMA,
    Server,
    open_request,
    stream_events,
    wait_until,
    wait_until_idle,
)

from graft import EngineArgs, __version__
from graft.runtime.loading import load_model
from graft.server.args import ServerArgs
from graft.server.http_server import HttpServer


@pytest.fixture(scope="module")
def narrow():
    with Server(LLAMA, "--max-num-seqs", "1", "--max-num-batched-tokens", "8") as server:
        yield server


def num_open(engine):
    stats = engine.stats()
    return stats.num_running + stats.num_waiting


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_closing_the_connection_stops_the_work(narrow, phase, stream):
    long_prompts = {"prompt": [[i % 300, i // 300] + [1] * 1000 for i in range(500)], "n": 1}
    body = ENDLESS | long_prompts | {"max_tokens": 1} if phase == "prefill" else ENDLESS
    before = narrow.engine.stats().num_generated_tokens
    with open_request(narrow.address, **body, stream=stream):
        wait_until(lambda: narrow.engine.stats().num_used_blocks > 0)
    wait_until_idle(narrow.engine)
    assert narrow.engine.stats().num_generated_tokens - before < 250 * body["max_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_queued_request_dies_with_its_connection(narrow, stream):
    with open_request(narrow.address, **ENDLESS):
        wait_until(lambda: num_open(narrow.engine) > 0)
        with open_request(narrow.address, **ENDLESS | {"n": 1000}, stream=stream):
            wait_until(lambda: num_open(narrow.engine) > 1000)
        wait_until(lambda: num_open(narrow.engine) <= 500)
        assert num_open(narrow.engine) > 250, "the other request must go on"
    wait_until_idle(narrow.engine)


def test_a_request_with_many_choices_lets_a_later_one_in(narrow):
    with open_request(narrow.address, **ENDLESS):
        wait_until(lambda: num_open(narrow.engine) > 0)
        assert narrow.complete(prompt="a", max_tokens=1)["finish_reason"]
        assert num_open(narrow.engine) > 250
    wait_until_idle(narrow.engine)


def test_health_answers_while_many_requests_are_open(narrow):
    with contextlib.ExitStack() as connections:
        for index in range(500):
            body = ENDLESS | {"n": 2, "stream": index % 2 == 0}
            connections.enter_context(open_request(narrow.address, **body))
        wait_until(lambda: num_open(narrow.engine) > 800)
        assert narrow.http.get("/health").status_code == 200
        assert narrow.http.get("/load").json()["server_load"] > 400
    wait_until_idle(narrow.engine)


def test_a_burst_of_connections_is_accepted_in_few_turns_of_the_loop():
    async def count_turns():
        server = HttpServer(load_model(EngineArgs(LLAMA)), ServerArgs("base"))
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:
            serving = asyncio.create_task(server.serve([listener]))
            while not server.started:
                await asyncio.sleep(0)
            for _ in range(100):
                clients.enter_context(socket.create_connection(listener.getsockname()))
            turns = 0
            while len(server.server_state.connections) < 100:
                await asyncio.sleep(0)
                turns += 1
            server.should_exit = True
            await serving
        return turns

    assert uvloop.run(count_turns()) < 10


def test_health_fails_while_a_step_is_stalled():
    """Every step counts as stalled here, so the probe need only meet one."""
    with Server(LLAMA, "--max-step-seconds", "0") as server:
        with open_request(server.address, **ENDLESS):
            wait_until(lambda: "--max-step-seconds" in server.http.get("/health").text)
        wait_until(lambda: server.http.get("/health").status_code == 200)


def test_concurrent_requests_equal_the_same_alone(server):
    names = ["base", "llama-r8", "llama-r64", "llama-qv"] * 8
    bodies = [
        {"model": name, "prompt": "word " * (index + 1), "seed": index, "logprobs": 3}
        for index, name in enumerate(names)
    ]
    alone = [server.complete(**body) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: server.complete(**body), bodies)) == alone


def test_one_adapter_slot_starves_nobody():
    modules = [f"{name}={ADAPTERS / name}" for name in ("llama-r8", "llama-qv")]
    with Server(LLAMA, "--max-loras", "1", "--lora-modules", *modules) as server:
        busy = ENDLESS | {"model": "llama-r8", "n": 4, "max_tokens": 100}
        served = []

        def keep_busy():
            while not served:
                server.complete(**busy)

        with ThreadPoolExecutor(3) as pool:
            traffic = [pool.submit(keep_busy) for _ in range(3)]
            try:
                wait_until(lambda: num_open(server.engine) > 4)
                choice = server.complete(model="llama-qv", prompt="a", ignore_eos=True)
            finally:
                served.append(True)
    assert choice["finish_reason"] == "length"
    assert [future.exception() for future in traffic] == [None] * 3


def test_a_stopped_engine_fails_streams_requests_and_health():
    with Server(LLAMA, "--max-num-seqs", "1") as server:
        with server.http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"stream": True}
        ) as reply:
            server.engine.stop()
            assert stream_events(reply.read().decode())[-1]["error"]["code"] == 503
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_models_health_version_and_request_id():
    path = str(ADAPTERS / "llama-qv")
    modules = [f"a/b={path}", json.dumps({"name": "c", "path": path, "base_model_name": "origin"})]
    with Server(LLAMA, "--served-model-name", "one", "two", "--lora-modules", *modules) as server:
        cards = [(m.id, m.root, m.parent, m.max_model_len) for m in server.client.models.list()]
        assert cards == [
            ("one", str(LLAMA), None, 1024),
            ("two", str(LLAMA), None, 1024),
            ("a/b", path, "one", None),
            ("c", path, "origin", None),
        ]
        assert server.http.get("/health").content == b""
        assert server.http.get("/version").json() == {"version": __version__}
        reply = server.client.completions.create(
            model="two", prompt="a", extra_headers={"X-Request-Id": "mine"}
        )
        assert (reply.model, reply.id) == ("one", "cmpl-mine")
