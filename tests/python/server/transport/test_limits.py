import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    BLOCKING,
    BY_PRIORITY,
    ENDLESS,
    LLAMA,
    PATIENCE_SECONDS,
    Server,
    open_request,
    wait_until,
    wait_until_idle,
)

from graft.server.transport import connection, request_tracker
from graft.server.transport.body import MAX_BODY_BYTES
from graft.text.tokenizer import Tokenizer

JSON = {"content-type": "application/json"}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def small():
    with Server(
        LLAMA, "--max-num-seqs", "8", "--max-open-sequences", "510", *BY_PRIORITY
    ) as server:
        yield server


def send(server, **body):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | body)


def load_of(server):
    return server.http.get("/load").json()["server_load"]


def connect(server, data):
    client = socket.create_connection(server.address, PATIENCE_SECONDS)
    client.sendall(data)
    return client


def test_a_full_queue_refuses_work_and_still_answers_probes(small):
    with open_request(small.address, **BLOCKING):
        wait_until(lambda: small.engine.stats().num_running > 0)
        refusal = send(small, n=11)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "--max-open-sequences" in refusal.json()["error"]["message"]
        with open_request(small.address, **ENDLESS | {"n": 10}):
            # No body is needed for this refusal, so none is read.
            wait_until(lambda: small.http.post("/v1/completions").status_code == 503)
            assert (small.http.get("/health").status_code, load_of(small)) == (200, 2)
    wait_until(lambda: load_of(small) == 0)
    assert send(small, n=511).status_code == 200, "alone, any request fits"


def test_a_body_that_will_be_too_large_is_refused_before_it_is_sent(small):
    with connect(small, HEAD + b"Content-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("value", "status"),
    [
        (b"[" * 150 + b"]" * 150, 200),
        (b"[" * 250 + b"]" * 250, 400),
        (b"[" + b"0," * 2**22 + b"0]", 413),
        (b"[" + b"[]," * 2**19 + b"0]", 413),
        (b'"data:image/png;base64,' + b"A" * (32 * 2**20 * 4 // 3) + b'"', 200),
    ],
    ids=["deep", "too deep", "too many values", "too many lists", "the largest image"],
)
def test_the_limits_on_a_bodys_json(small, value, status):
    pieces = iter([b'{"prompt": "a", "max_tokens": 1, "unknown": ', value, b"}"])
    assert small.http.post("/v1/completions", content=pieces, headers=JSON).status_code == status


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(small, monkeypatch):
    monkeypatch.setattr(request_tracker, "MAX_HELD_BYTES", 300_000)
    large = {"unknown": "a" * 200_000}
    with connect(small, HEAD + b"Content-Length: 999999\r\n\r\n" + b" " * 200_000):
        wait_until(lambda: load_of(small) == 1)
        wait_until(lambda: send(small, **large).status_code == 503)
        monkeypatch.setattr(request_tracker, "MAX_HELD_BYTES", 0)
        assert (send(small, **large).status_code, send(small).status_code) == (503, 200)
    monkeypatch.setattr(request_tracker, "MAX_HELD_BYTES", 300_000)
    wait_until(lambda: load_of(small) == 0)
    assert send(small, **large).status_code == 200


def test_endless_headers_are_cut_off(small, monkeypatch):
    monkeypatch.setattr(connection, "MAX_HEAD_BYTES", 1000)
    with connect(small, HEAD + b"X-Long: " + b"a" * 1000) as client:
        assert client.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("sent", [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"])
def test_a_client_that_never_finishes_its_request_is_dropped(small, monkeypatch, sent):
    monkeypatch.setattr(connection, "SENDING_SECONDS", 0.1)
    with contextlib.suppress(ConnectionError), connect(small, sent) as client:
        assert client.recv(1) == b""
    monkeypatch.undo()
    wait_until(lambda: load_of(small) == 0)


def test_a_reader_that_stops_holds_up_nobody_and_is_dropped_in_the_end(monkeypatch):
    # Each chunk repeats the name, so these few tokens are more than a socket's buffers hold.
    body = ENDLESS | {"n": 64, "max_tokens": 4, "stream": True}
    with Server(LLAMA, "--served-model-name", "a" * 200_000) as server:
        with open_request(server.address, **body):
            wait_until(lambda: server.engine.stats().num_generated_tokens == 64 * 4)
            wait_until_idle(server.engine)
            assert (send(server).status_code, load_of(server)) == (200, 1)
        wait_until(lambda: load_of(server) == 0)
        monkeypatch.setattr(connection, "READING_SECONDS", 0.05)
        with open_request(server.address, **body) as client:
            assert client.recv(12) == b"HTTP/1.1 200"
            wait_until(lambda: load_of(server) == 0)


def test_an_id_is_bounded(small):
    assert send(small, request_id="a" * 1024).status_code == 200
    assert send(small, request_id="a" * 1025).json()["error"]["param"] == "request_id"


def test_huge_prompts_hold_up_nobody(small, monkeypatch):
    entered, released, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, *args, **kwargs):
        if text == "huge":
            entered.set()
            assert released.wait(PATIENCE_SECONDS)
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(40) as pool:
        huge = [pool.submit(send, small, prompt="huge", unknown="a" * 2**20) for _ in range(40)]
        try:
            wait_until(lambda: entered.is_set() and load_of(small) == 40)
            assert send(small).status_code == send(small, unknown="a" * 2**16).status_code == 200
            assert small.http.get("/metrics").status_code == 200
        finally:
            released.set()
    assert {future.result().status_code for future in huge} == {200}
