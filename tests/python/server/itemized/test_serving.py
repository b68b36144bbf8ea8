"""Keys, request ids, limits, metrics, cancellation and shutdown cover both APIs."""

import signal
import socket

import anthropic
import httpx
import pytest
from actor import named_events
from support import (
    BLOCKING,
    BY_PRIORITY,
    LLAMA,
    PATIENCE_SECONDS,
    Server,
    open_request,
    scrape,
    serve_process,
    wait_until,
    wait_until_idle,
)

from graft.server.transport import request_tracker
from graft.server.transport.body import MAX_BODY_BYTES

BODIES = {
    "/v1/responses": {"input": "a", "max_output_tokens": 3, "ignore_eos": True},
    "/v1/messages": {
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 3,
        "ignore_eos": True,
    },
}
EACH_API = pytest.mark.parametrize("path", BODIES)
# With BLOCKING, one sequence at a time leaves no room for another request to start.
ONE_AT_A_TIME = ["--max-num-seqs", "1", *BY_PRIORITY]


@pytest.fixture(scope="module")
def small():
    with Server(LLAMA, *ONE_AT_A_TIME, "--max-open-sequences", "501") as server:
        yield server


def load_of(server):
    return server.http.get("/load").json()["server_load"]


def test_keys_and_request_ids():
    flags = ["--api-key", "secret", "--enable-request-id-headers", "--root-path", "/llm"]
    question = {"model": "base", "max_tokens": 1, "messages": BODIES["/v1/messages"]["messages"]}
    with (
        Server(LLAMA, *flags) as server,
        anthropic.Anthropic(base_url=f"{server.url}/llm", api_key="secret") as client,
    ):
        reply = client.messages.create(**question)
        assert reply.id == f"msg_{reply._request_id}"
        with pytest.raises(anthropic.AuthenticationError) as raised:
            client.with_options(api_key="secre").messages.create(**question)
        error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
        assert error.type == "authentication_error"
        with pytest.raises(anthropic.BadRequestError) as raised:
            client.messages.create(**question | {"max_tokens": 0})
        assert raised.value.body["type"] == "error"

        for path, body in BODIES.items():
            for key, status in [("secret", 200), ("", 401)]:
                headers = {"x-api-key": key, "x-request-id": "mine"}
                response = server.http.post(path, json=body, headers=headers)
                assert (response.status_code, response.headers["x-request-id"]) == (status, "mine")


@EACH_API
def test_metrics_count_the_reply_and_its_tokens(small, path):
    def counts():
        total = scrape(small)
        replies = total("http_requests_total", handler=path, status="2xx")
        return replies or 0, total("vllm:generation_tokens_total") or 0

    before = counts()
    small.http.post(path, json=BODIES[path])
    assert counts() == (before[0] + 1, before[1] + 3)


@EACH_API
def test_a_full_server_refuses_and_a_disconnect_cancels(small, path):
    wait_until_idle(small.engine)  # so that the running request below is the blocking one
    with open_request(small.address, **BLOCKING):
        wait_until(lambda: small.engine.stats().num_running > 0)
        with small.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as waiting:
            assert (waiting.status_code, load_of(small)) == (200, 2)
            refusal = small.http.post(path, json=BODIES[path])
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert (refusal.json()["error"]["type"] == "overloaded_error") == ("messages" in path)
            aborted = scrape(small)("vllm:request_success_total", finished_reason="abort") or 0
        wait_until(lambda: load_of(small) == 1)
        total = scrape(small)
        assert total("vllm:request_success_total", finished_reason="abort") == aborted + 1
    wait_until(lambda: load_of(small) == 0)


@EACH_API
def test_a_body_is_bounded(small, path):
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection(small.address, PATIENCE_SECONDS) as client:
        client.sendall(f"{head}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_stored_conversation_counts_as_part_of_the_body(small, monkeypatch):
    body = BODIES["/v1/responses"]
    earlier = small.post("responses", **body, metadata={"padding": "a" * 2**17})
    continued = body | {"previous_response_id": earlier["id"], "stream": True}
    assert named_events(small.http.post("/v1/responses", json=continued))[-1]["response"]["usage"]
    monkeypatch.setattr(request_tracker, "MAX_HELD_BYTES", 2**16)
    assert small.http.post("/v1/responses", json=continued).status_code == 503


def test_shutdown_drains_streams_and_then_fails_them_in_each_apis_way():
    with (
        serve_process(LLAMA, *ONE_AT_A_TIME, "--shutdown-timeout", "600") as (process, url, _),
        httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS) as http,
    ):

        def open_stream(path, body):
            request = http.build_request("POST", path, json=body | {"stream": True})
            return http.send(request, stream=True)

        def last_events(response):
            response.read()
            return named_events(response)[-2:]

        first = open_stream("/v1/completions", BLOCKING)
        drained = [open_stream(path, body) for path, body in BODIES.items()]
        second = open_stream("/v1/completions", BLOCKING | {"priority": 1})
        failed = [open_stream(path, body | {"priority": 2}) for path, body in BODIES.items()]
        process.send_signal(signal.SIGTERM)
        assert "Waiting up to 600 s" in process.stderr.readline()
        first.close()
        ends = [last_events(response)[-1]["type"] for response in drained]
        assert ends == ["response.incomplete", "message_stop"]
        process.send_signal(signal.SIGTERM)
        (error, response), (message_error,) = map(last_events, failed)
        second.close()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert (error["type"], response["response"]["status"]) == ("error", "failed")
    assert message_error["error"]["type"] == "overloaded_error"
