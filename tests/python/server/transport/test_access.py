import types

import openai
import pytest
from support import LLAMA, Server

from graft.server.args import ServerArgs
from graft.server.transport.listener import start_listening

KEY = {"Authorization": "Bearer second"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded():
    flags = ["--api-key", "first", "second", "--root-path", "/llm/", "--enable-request-id-headers"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        server = Server(LLAMA, *flags, "--allowed-origins", f'["{ORIGIN}"]')
    with server:
        yield server


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_every_route_but_two_needs_the_key(guarded, prefix):
    paths = guarded.http.get("/openapi.json", headers=KEY).json()["paths"]
    assert {"/v1/load_lora_adapter", "/server_info", "/classify", "/ping"} <= paths.keys()
    for path, methods in paths.items():
        for method in methods:
            without = guarded.http.request(method, prefix + path)
            assert without.status_code == (200 if path in ("/health", "/metrics") else 401), path
            status = guarded.http.request(method, prefix + path, headers=KEY).status_code
            assert status in ((400, 404) if "{" in path else (200, 400)), path


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Bearer first", 200),
        (b"bearer  first", 200),
        (b"Bearer firs", 401),
        (b"Bearer first1", 401),
        (b"Bearer", 401),
        (b"Basic first", 401),
        (b"first", 401),
        (b"Bearer \xff\xfe", 401),
    ],
)
def test_only_a_whole_bearer_key_passes(guarded, header, status):
    assert guarded.http.get("/version", headers={b"Authorization": header}).status_code == status


def test_the_openai_client_is_told_as_vllm_tells_it(guarded):
    with pytest.raises(openai.AuthenticationError) as raised:
        guarded.client.models.list()
    assert raised.value.response.json() == {"error": "Unauthorized"}
    assert guarded.client.with_options(api_key="first").models.list().data[0].id == "base"


def test_a_browser_may_call_only_from_an_allowed_origin(guarded):
    def preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,content-type",
        }
        return guarded.http.options("/v1/completions", headers=headers)

    assert (preflight(ORIGIN).status_code, preflight("https://b.example").status_code) == (200, 400)
    refusal = guarded.http.get("/version", headers={"Origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)


@pytest.mark.parametrize("sent", [{}, {"X-Request-Id": "mine"}])
def test_the_id_in_the_header_is_the_replys(guarded, server, sent):
    reply = guarded.http.post("/v1/completions", json={"prompt": "a"}, headers=KEY | sent)
    assert reply.json()["id"] == f"cmpl-{reply.headers['x-request-id']}"
    assert reply.json()["id"].endswith(sent.get("X-Request-Id", ""))
    assert "x-request-id" not in server.http.get("/health", headers=sent).headers


def test_the_dev_routes_need_their_switch(guarded, server):
    def num_cached():
        body = {"prompt": "word " * 40, "max_tokens": 1}
        guarded.http.post("/v1/completions", json=body, headers=KEY).raise_for_status()
        return guarded.engine.stats().num_prefix_hits

    first, second = num_cached(), num_cached()
    assert guarded.http.post("/reset_prefix_cache", headers=KEY).status_code == 200
    assert first < second == num_cached()
    assert server.http.post("/reset_prefix_cache").status_code == 404


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [
        ("0.0.0.0", None, True),
        ("0.0.0.0", "k", False),
        ("127.0.0.2", None, False),
        ("::", None, True),
    ],
)
def test_listening_beyond_loopback_with_no_key_is_warned_of(caplog, host, key, warns):
    listener = types.SimpleNamespace(listen=lambda _: None, getsockname=lambda: (host, 8000))
    start_listening(listener, ServerArgs("m", api_key=key))
    assert ("--api-key" in caplog.text) == warns
