import pytest
from support import LLAMA, Server, read_json

MESSAGES = [{"role": "user", "content": "Hello"}]


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_tokenize_gives_the_ids_that_the_model_would_get(server):
    ids = {"max_tokens": 1, "return_token_ids": True}
    chat = server.post("chat/completions", messages=MESSAGES, **ids)["prompt_token_ids"]
    assert post(server, "/tokenize", messages=MESSAGES)["tokens"] == chat
    plain = server.complete(prompt="é the", **ids)["prompt_token_ids"]
    assert post(server, "/tokenize", prompt="é the", return_token_strs=True) == {
        "count": 4,
        "max_model_len": 1024,
        "tokens": plain,
        "token_strs": ["<|begin_of_text|>", "Ã", "©", "Ġthe"],
    }
    assert post(server, "/detokenize", tokens=plain) == {"prompt": "<|begin_of_text|>é the"}


@pytest.mark.parametrize("size", [0, 5000])
def test_a_text_need_not_fit_the_model(server, size):
    assert post(server, "/tokenize", prompt="7" * size, add_special_tokens=False)["count"] == size


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}),
        ("/detokenize", {"tokens": [384]}),
        ("/generative_scoring", {"query": "a", "items": [], "label_token_ids": [1]}),
        ("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": []}),
        ("/generative_scoring", {"query": [1] * 1024, "items": ["b"], "label_token_ids": [1]}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_that_cannot_be_served(server, path, body):
    assert server.http.post(path, json=body).json()["error"]["type"] == "BadRequestError"


def test_tokenizer_info_needs_its_flag(server):
    assert server.http.get("/tokenizer_info").status_code == 404
    with Server(LLAMA, "--enable-tokenizer-info-endpoint") as own:
        info, stored = (
            own.http.get("/tokenizer_info").json(),
            read_json(LLAMA / "tokenizer_config.json"),
        )
    for key in ("bos_token", "eos_token", "chat_template", "model_max_length"):
        assert info[key] == stored[key]
