import json

import pytest
from support import TOKENIZERS, read_json
from tokenizers import Tokenizer

from graft import CheckpointError
from graft.text.tokenizer_json import read_tokenizer_json


def merges_as_lines(stored):
    stored["model"]["merges"] = ["#version: 0.2", *map(" ".join, stored["model"]["merges"])]


def other_options(stored):
    stored["model"] |= {"ignore_merges": True, "end_of_word_suffix": "</w>", "dropout": 0.5}


def no_options(stored):
    stored["model"] = {key: stored["model"][key] for key in ("type", "vocab", "merges")}


def unknown_option(stored):
    stored["model"]["of_a_later_version"] = 1


def no_type(stored):
    del stored["model"]["type"]


def odd_added_tokens(stored):
    first = stored["added_tokens"][0]
    known = list(stored["model"]["vocab"])[-1]
    stored["added_tokens"] += [
        first | {"content": "<new>", "id": 9000, "special": False, "normalized": True},
        first | {"content": known, "id": 9001, "lstrip": True},
        first | {"content": "<new>", "id": 9002, "single_word": True},
    ]


@pytest.mark.parametrize("name", ["byte-level.json", "byte-fallback.json"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda _: None,
        merges_as_lines,
        other_options,
        no_options,
        unknown_option,
        no_type,
        odd_added_tokens,
    ],
)
def test_builds_what_the_library_reads(name, edit, tmp_path):
    stored = read_json(TOKENIZERS / name)
    edit(stored)
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    assert read_tokenizer_json(path).to_str() == Tokenizer.from_file(str(path)).to_str()


def test_another_model_is_read_too(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "yes": 1}, "unk_token": "?"}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"model": model}))
    assert read_tokenizer_json(path).encode("yes").ids == [1]


def test_a_merge_of_unknown_tokens_is_refused(tmp_path):
    stored = read_json(TOKENIZERS / "byte-level.json")
    stored["model"]["merges"].append(["no such", "token"])
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(stored))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json: is not a tokenizer"):
        read_tokenizer_json(path)
