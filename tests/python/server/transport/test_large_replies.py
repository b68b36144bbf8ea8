import json
import random

import pytest
from support import LLAMA, Server, open_request, wait_until

from graft.server.transport import json_pieces, replies
from graft.server.transport.json_pieces import Rows

SCORED = {"max_tokens": 5, "seed": 1, "n": 3, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "Hi 🦜"}], "logprobs": True, "top_logprobs": 3}


@pytest.fixture(scope="module")
def server():
    with Server(LLAMA) as server:
        yield server


def draw(rng, depth):
    """A value, and the same with some of its lists made lazy."""
    kind = rng.choice(["scalar", "scalars", "dict", "list"] if depth else ["scalar"])
    if kind == "scalar":
        return (rng.choice([None, True, -1.5, 7, "", 'a"\u2028']),) * 2
    if kind == "scalars":
        return (list(range(rng.randrange(9))),) * 2
    pairs = [draw(rng, depth - 1) for _ in range(rng.randrange(4))]
    plain, lazy = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if kind == "dict":
        return tuple({f'"{i}': one for i, one in enumerate(items)} for items in (plain, lazy))
    return plain, rng.choice([list, iter, Rows])(lazy)


@pytest.mark.parametrize("write", [json_pieces.encode, json_pieces.pieces])
def test_the_text_equals_the_standard_encoders(write, monkeypatch):
    monkeypatch.setattr(json_pieces, "_SCALARS_PER_PIECE", 4)
    rng = random.Random(0)
    for _ in range(500):
        plain, lazy = draw(rng, 4)
        assert "".join(write(lazy)) == json.dumps(plain, separators=(",", ":"))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": ["a b", "c"], "echo": True, "logprobs": 2}),
        ("chat/completions", CHAT | {"prompt_logprobs": 0}),
    ],
)
def test_a_reply_in_batches_equals_one_that_is_written_at_once(server, route, body, monkeypatch):
    def ask():
        one_step = body | SCORED | {"max_tokens": 1}
        chunks = [json.dumps(chunk["choices"]) for chunk in server.stream(route, **one_step)]
        response = server.http.post(f"/v1/{route}", json=body | SCORED)
        reply = response.json() | {"id": None, "created": None}
        return "content-length" in response.headers, reply, sorted(chunks)

    has_length, *at_once = ask()
    monkeypatch.setattr(replies, "_INLINE_SIZE", 0)
    monkeypatch.setattr(replies, "_BATCH_BYTES", 100)
    assert (has_length, ask()) == (True, (False, *at_once))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_not_written_on_once_its_client_has_left(server, stream):
    # Over 2 GB, if it were read.
    body = {"prompt": [5] * 1000, "n": 1024, "max_tokens": 1, "echo": True, "logprobs": 20}
    with open_request(server.address, **body, stream=stream) as client:
        while b"top_logprobs" not in client.recv(2**16):
            pass
    wait_until(lambda: server.http.get("/load").json()["server_load"] == 0)
    assert server.complete(prompt="a", max_tokens=1, logprobs=20, echo=True)["logprobs"]
