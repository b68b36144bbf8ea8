import numpy as np
import pytest
from made_adapters import R8, base_tensor, load, updatable_server, variant
from support import LLAMA, read_json
from tokenizers import Tokenizer

from graft import LLM, LoRARequest, SamplingParams

NEW_TOKEN, NEW_ID = "<|new|>", 384
TWIN_ID = 70  # the new token's rows are copies of this one's
TEMPLATE = "{{ bos_token }}<|new|>{{ messages[0].content }}"
MESSAGES = [{"role": "user", "content": "Hello"}]


def widened(folder, files):
    tensors = {}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = base_tensor(name)
        tensors[name] = np.concatenate([rows, rows[[TWIN_ID]]])
    return variant(folder, tensors, files, modules_to_save=["embed_tokens", "lm_head"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    tokenizer = Tokenizer.from_file(str(LLAMA / "tokenizer.json"))
    tokenizer.add_tokens([NEW_TOKEN])
    settings = {"tokenizer_config.json": read_json(LLAMA / "tokenizer_config.json")}
    own = settings | {"tokenizer.json": tokenizer.to_str(), "chat_template.jinja": TEMPLATE}
    widened(root / "whole", own), widened(root / "same", own)
    widened(root / "list-only", {"added_tokens.json": {NEW_TOKEN: NEW_ID}})
    variant(root / "template-only", files={"chat_template.jinja": "Q: {{ messages[0].content }}"})
    variant(root / "plain")
    return root


@pytest.fixture(scope="module")
def served(folder):
    with updatable_server("--lora-dir", folder) as server:
        yield server


def prompt_ids(server, route, model, **body):
    reply = server.post(route, model=model, max_tokens=1, return_token_ids=True, **body)
    return reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize("name", ["whole", "list-only"])
def test_added_tokens_are_read_and_written_for_their_adapter_alone(served, name):
    assert prompt_ids(served, "completions", name, prompt=NEW_TOKEN)[-1] == NEW_ID
    choice = served.complete(model=name, prompt="a", max_tokens=2, allowed_token_ids=[NEW_ID])
    assert choice["text"] == NEW_TOKEN * 2
    for other in ("base", "plain"):
        assert NEW_ID not in prompt_ids(served, "completions", other, prompt=NEW_TOKEN)
        body = {"model": other, "prompt": [NEW_ID]}
        assert served.http.post("/v1/completions", json=body).status_code == 400


def test_grammars_and_tokenizer_routes_know_the_added_tokens(served):
    fields = {"prompt": "a", "guided_regex": "[<|>new]{7}", "seed": 1}
    own = served.complete(model="whole", logit_bias={NEW_ID: 100}, return_token_ids=True, **fields)
    assert (own["text"], own["token_ids"][0]) == (NEW_TOKEN, NEW_ID)
    assert len(served.complete(model="base", **fields)["text"]) == 7
    tokens = served.http.post("/tokenize", json={"model": "whole", "prompt": NEW_TOKEN}).json()
    assert tokens["tokens"][-1] == NEW_ID
    text = served.http.post("/detokenize", json={"model": "whole", "tokens": [NEW_ID]}).json()
    assert text == {"prompt": NEW_TOKEN}


def test_each_adapter_has_its_own_template_or_else_the_models(served):
    def chat_ids(name):
        return prompt_ids(served, "chat/completions", name, messages=MESSAGES)

    tokenizer = served.model.tokenizer
    hello = tokenizer.encode("Hello", add_special_tokens=False)
    assert chat_ids("whole") == [tokenizer.bos_token_id, NEW_ID, *hello]
    assert tokenizer.decode(chat_ids("template-only")) == "Q: Hello"
    assert chat_ids("list-only") == chat_ids("plain") == chat_ids("base") != chat_ids("whole")


def test_equal_files_share_one_tokenizer(served):
    def tokenizer_of(name):
        with served.model.adapters.discover(name) as lease:
            return lease.adapter().text.tokenizer

    assert tokenizer_of("whole") is tokenizer_of("same") is not served.model.tokenizer
    assert tokenizer_of("template-only") is served.model.tokenizer


def test_llm_tokenizes_each_prompt_for_its_adapter(llm, folder):
    loras = [LoRARequest("whole", 1, folder / "whole"), LoRARequest("r8", 2, R8), None]
    outputs = llm.chat([MESSAGES] * 3, SamplingParams(max_tokens=1), lora_request=loras)
    assert [NEW_ID in output.prompt_token_ids for output in outputs] == [True, False, False]


def test_a_template_given_by_the_user_outranks_the_adapters(folder):
    llm = LLM(LLAMA, chat_template="A: {{ messages[0].content }}")
    lora = LoRARequest("whole", 1, folder / "whole")
    assert (
        llm.chat(MESSAGES, SamplingParams(max_tokens=1), lora_request=lora)[0].prompt == "A: Hello"
    )


def test_a_broken_tokenizer_fails_the_load_and_is_named(served, tmp_path):
    response = load(served, "broken", variant(tmp_path, files={"tokenizer.json": "{"}))
    assert response.status_code == 400
    assert str(tmp_path / "tokenizer.json") in response.text
