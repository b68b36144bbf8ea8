import pytest
from gguf_vocabularies import EXPECTED, TEXTS, byte_level, cases, scored, write_gguf
from support import read_json, write_files

from graft.adapters.text_assets import TextAssetCache
from graft.args.engine import EngineArgs
from graft.checkpoint.generation_config import load_sampling_defaults
from graft.errors import CheckpointError
from graft.runtime.loading import load_text_assets
from graft.text.chat_template import load_chat_template
from graft.text.tokenizer import Tokenizer

KEY = "tokenizer.ggml."
CASES = cases()
HELLO = [{"role": "user", "content": "hello"}]
TEMPLATE = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}


@pytest.fixture
def write(tmp_path):
    return lambda metadata, name="model.gguf": write_gguf(tmp_path / name, metadata)


def assets_of(model, **flags) -> TextAssetCache:
    return load_text_assets(EngineArgs(model, **flags), model)


@pytest.mark.parametrize(("name", "expected"), read_json(EXPECTED).items())
def test_ids_are_those_of_llama_cpp(name, expected, write):
    tokenizer = Tokenizer(write(CASES[name]))
    assert [tokenizer.encode(text) for text in TEXTS[: len(expected)]] == expected
    for text in (TEXTS[0], TEXTS[1], TEXTS[3]):
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_control_tokens_are_special_and_padding_is_no_token(write):
    metadata = byte_level("qwen2")
    tokenizer, padding = Tokenizer(write(metadata)), len(metadata[f"{KEY}tokens"]) - 1
    assert set(tokenizer.special_ids_by_text) == {"<s>", "</s>", "<|turn|>"}
    assert tokenizer.decode(tokenizer.encode("<|turn|><think>a"), True) == "<think>a"
    assert tokenizer.token_bytes(padding) == b""


def test_a_vocabulary_without_scores_merges_in_the_order_of_its_ids(write):
    metadata = CASES["sentencepiece"]
    flat = metadata | {f"{KEY}scores": [-1000.0] * len(metadata[f"{KEY}tokens"])}
    tokenizer = Tokenizer(write(flat))
    assert list(map(tokenizer.encode, TEXTS)) == read_json(EXPECTED)["sentencepiece"]


def test_the_original_tokenizers_normalizer_and_prefix_rule_are_honoured(write):
    tokenizer = Tokenizer(write(byte_level("qwen2") | {f"{KEY}normalizer.nfc": True}))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "\u00e9"
    for scheme, spaced in [("first", " a<think>a"), ("always", " a<think> a")]:
        tokenizer = Tokenizer(write(scored() | {f"{KEY}metaspace.prepend_scheme": scheme}))
        pieces = map(tokenizer.token_text, tokenizer.encode("a<think>a", False))
        assert "".join(pieces) == spaced


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "falcon"}, "pre is 'falcon'.*--tokenizer"),
        ({"pre": None}, "pre is missing.*--tokenizer"),
        ({"model": "rwkv"}, "model is 'rwkv'.*--tokenizer"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1, 2]}, r"tokens\[0\] is 1, but must be text"),
        ({"token_type": [1]}, "token_type has 1 items"),
        ({"merges": None}, "merges is missing"),
        ({"merges": "a b"}, "merges is 'a b', but must be an array"),
        ({"merges": ["a b c"]}, "merges must hold pairs"),
        ({"merges": ["<|turn|> <|turn|>"]}, "merges must hold pairs"),
        ({"add_bos_token": "no"}, "add_bos_token is 'no', but must be true or false"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_by_name(changes, message, write):
    path = write(CASES["qwen2"] | {KEY + key: value for key, value in changes.items()})
    with pytest.raises(CheckpointError, match=f"model.gguf: {KEY}{message}"):
        Tokenizer(path)


def test_templates_are_read_by_name(write):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    path = write(CASES["qwen2"] | TEMPLATE | named)
    template = load_chat_template(path, Tokenizer(path).special_tokens_map)
    assert template.render(HELLO) == "<s>hello</s>"
    assert template.render(HELLO, tools=[]) == "tools"


def test_sampling_defaults_come_from_the_metadata(write):
    stored = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 0}
    path = write({f"general.sampling.{key}": value for key, value in stored.items()})
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert load_sampling_defaults(path, "auto", None).values == expected
    assert load_sampling_defaults(path, "vllm", None).values == {}


def test_another_tokenizer_overrides_the_files_but_may_leave_it_the_template(write):
    model = write(byte_level("unheard-of") | TEMPLATE)
    assets = assets_of(model, tokenizer=write(CASES["sentencepiece"], "other.gguf")).base
    assert assets.tokenizer.encode(TEXTS[0]) == read_json(EXPECTED)["sentencepiece"][0]
    assert assets.chat_template.render(HELLO) == "<s>hello</s>"


def test_an_adapters_own_files_outrank_the_metadata_one_by_one(write, tmp_path):
    metadata = CASES["llama-bpe"] | TEMPLATE
    cache, size = assets_of(write(metadata)), len(metadata[f"{KEY}tokens"]) - 1

    def load(name, files):
        return cache.load(write_files(tmp_path / name, files))[0]

    assets = load("template", {"chat_template.jinja": "{{ eos_token }}"})
    assert assets.tokenizer is cache.base.tokenizer
    assert assets.chat_template.render(HELLO) == "</s>"

    added = {size: {"content": "<new>", "special": True}}
    settings = {"eos_token": "<new>", "added_tokens_decoder": added}
    assets = load("settings", {"tokenizer_config.json": settings})
    assert assets.tokenizer.encode("a<new>") == [*cache.base.tokenizer.encode("a"), size]
    assert assets.chat_template.render(HELLO) == "<s>hello<new>"
