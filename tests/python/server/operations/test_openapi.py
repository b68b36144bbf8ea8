"""Requests that schemathesis derives from the server's own description get no 5xx.

For a longer run, set GRAFT_FUZZ_EXAMPLES.
"""

import os

import hypothesis
import hypothesis.configuration
import pytest
import schemathesis
from support import ADAPTERS, FIXTURES, LLAMA, ROOT, Server, wait_until_idle

hypothesis.configuration.set_hypothesis_home_dir(ROOT / ".cache/hypothesis")

NUM_EXAMPLES = int(os.environ.get("GRAFT_FUZZ_EXAMPLES", "4"))
SETTINGS = hypothesis.settings(
    max_examples=NUM_EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
STORED = "/v1/responses/{response_id}"
CHAT = {"messages": [{"role": "user", "content": "a"}]}
ADAPTER = {"lora_path": str(ADAPTERS / "llama-qv")}
POOLING = {
    **{path: {"input": "a"} for path in ("/v1/embeddings", "/pooling", "/classify")},
    "/v2/embed": {"texts": ["a"]},
    **{f"{v}/score": {"queries": "a", "documents": ["b"]} for v in ("", "/v1")},
    **{f"{v}/rerank": {"query": "a", "documents": ["b"]} for v in ("", "/v1", "/v2")},
}
ALIASES = ("/v1/score", "/v1/rerank", "/v2/rerank")
VALID = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": CHAT | {"max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages": CHAT | {"max_tokens": 2},
    "/v1/messages/count_tokens": CHAT,
    **POOLING,
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [1, 2]},
    "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/v1/load_lora_adapter": ADAPTER | {"lora_name": "a"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
}


@pytest.fixture(scope="module")
def target():
    """A text model, so no image URL is ever fetched."""
    flags = ["--max-model-len", "128", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        server = Server(LLAMA, *flags, "--trust-request-chat-template", "--reasoning-parser=qwen3")
    with server:
        yield server, server.http.get("/openapi.json").json()
        wait_until_idle(server.engine)
        assert server.http.get("/health").status_code == 200


@pytest.fixture(scope="module")
def embedder():
    with Server(FIXTURES / "retrieval/embedder") as server:
        yield server


def test_every_route_with_a_body_is_tried(target):
    paths = target[1]["paths"]
    assert {path for path in paths if "requestBody" in paths[path].get("post", {})} == set(VALID)


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", [path for path in VALID if path not in ALIASES])
def test_no_request_gets_a_server_error(target, embedder, path, mode):
    server, description = embedder if path in POOLING else target[0], target[1]
    operation = schemathesis.openapi.from_dict(description)[path]["POST"]

    def check(body):
        if "lora_path" in body:  # the server must not be sent to read other folders
            body = body | ADAPTER
        response = server.http.post(path, json=body)
        assert response.status_code < 500, response.text
        assert 'data: {"error"' not in response.text
        assert "event: error" not in response.text

    @SETTINGS
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def run(case):
        if isinstance(case.body, dict):  # test_errors.py has the bodies that are no object
            check(case.body)
            # The first bad field hides the rest, so each also goes alone in a sound request.
            for name, value in case.body.items():
                check(VALID[path] | {name: value})

    run()


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", [STORED, f"{STORED}/input_items"])
def test_no_read_of_a_stored_response_gets_a_server_error(target, path, mode):
    server, description = target
    operation = schemathesis.openapi.from_dict(description)[path]["GET"]
    stored = server.post("responses", **VALID["/v1/responses"])["id"]

    @SETTINGS
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def run(case):
        unknown = case.formatted_path
        assert server.http.delete(unknown).status_code < 500
        for url in (unknown, path.format(response_id=stored)):
            assert server.http.get(url, params=case.query).status_code < 500

    run()


def test_no_model_id_gets_a_server_error(target):
    server, description = target
    operation = schemathesis.openapi.from_dict(description)["/v1/models/{id}"]["GET"]

    @SETTINGS
    @hypothesis.given(operation.as_strategy())
    def run(case):
        assert server.http.get(case.formatted_path).status_code < 500

    run()
