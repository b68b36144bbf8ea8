import codecs

import pytest
from support import TOKENIZERS, read_json, tokenizer_folder, write_files

from graft import CheckpointError
from graft.text.tokenizer import Tokenizer

CASES = read_json(TOKENIZERS / "expected-ids.json")
TEXTS = CASES.pop("texts")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize("name", CASES)
def test_equals_transformers(name, tmp_path):
    case = CASES[name]
    tokenizer = Tokenizer(tokenizer_folder(case, tmp_path))
    assert [tokenizer.encode(text) for text in TEXTS] == case["ids"]
    bare = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS[:3]]
    assert bare == case["ids_without_special"]
    assert [tokenizer.decode(ids, True) for ids in case["ids"]] == case["decoded"]
    assert tokenizer.special_tokens_map == case["special_tokens_map"]
    assert tokenizer.eos_token_id == case["eos_token_id"]


def test_left_over_truncation_cuts_nothing(tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES["json-as-stored"], tmp_path))
    assert len(tokenizer.encode("7" * 3000, add_special_tokens=False)) == 3000


@pytest.mark.parametrize("name", ["json-as-stored", "merges-qwen2", "spm-llama"])
@pytest.mark.parametrize("character", ["a", "\n"])
def test_a_very_long_run_of_one_character(name, character, tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES[name], tmp_path))
    text = character * 200_000
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("name", ["json-special-tokens-map", "merges-added-tokens-file"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_editors_save_them(name, way, tmp_path):
    for path in tokenizer_folder(CASES[name], tmp_path).iterdir():
        path.write_bytes(SAVED_AS[way](path.read_text("utf-8")))
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.encode(text) for text in TEXTS] == CASES[name]["ids"]


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("json-as-stored", {"tokenizer.json": None}, "has no tokenizer.*--tokenizer"),
        ("json-as-stored", {"tokenizer.json": '{"model": '}, "tokenizer.json: is not a tokenizer"),
        ("json-as-stored", {"tokenizer.json": LFS_POINTER}, "git lfs pull"),
        ("json-as-stored", {"tokenizer_config.json": "[]"}, "must hold a JSON object"),
        ("json-as-stored", {"tokenizer_config.json": b"{\xe9}"}, "not UTF-8"),
        ("json-as-stored", {"tokenizer_config.json": {"eos_token": 2}}, "eos_token holds 2"),
        ("spm-llama", {"tokenizer_config.json": {"legacy": "no"}}, "legacy holds 'no'"),
        ("spm-llama", {"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "not a SentencePiece model"),
        ("spm-llama", {"tokenizer.model": LFS_POINTER}, "git lfs pull"),
        ("tiktoken-kimi", {"tiktoken.model": LFS_POINTER}, "git lfs pull"),
        ("tiktoken-kimi", {"tiktoken.model": "IQ== 0\n"}, "must have every byte"),
        ("merges-gpt2", {"merges.txt": "#version: 0.2\n\nq zz\n"}, "merges.txt: line 3"),
        ("merges-gpt2", {"merges.txt": "#version: 0.2\n"}, "merges.txt: has no merges"),
        ("merges-gpt2", {"tokenizer_config.json": {}}, "tokenizer_class GPT2Tokenizer, "),
    ],
)
def test_a_broken_file_is_named(name, files, words, tmp_path):
    write_files(tokenizer_folder(CASES[name], tmp_path), files)
    with pytest.raises(CheckpointError, match=words):
        Tokenizer(tmp_path)
