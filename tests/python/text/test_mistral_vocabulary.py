"""Mistral's own tokenizer files, against mistral-common's tokens."""

import json
from pathlib import Path

import pytest

from graft.errors import CheckpointError, InvalidRequestError
from graft.text.chat_template import load_chat_template
from graft.text.tokenizer import Tokenizer

FOLDER = Path(__file__).parents[2] / "fixtures/tokenizers/mistral"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TEKKEN = json.loads((FOLDER / "tekken.json").read_text())
CASES = {
    case["changes"].get("config", {}).get("version", case["file"]): case
    for case in EXPECTED["cases"]
}
HI = [{"role": "user", "content": "Hi"}]


def write(folder, case):
    if case["file"] == "tekken.json":
        (folder / "tekken.json").write_text(json.dumps(TEKKEN | case["changes"]))
    else:
        model = (FOLDER / "tokenizer.model").read_bytes()
        is_first = case["file"].endswith("v1")  # which has no special tokens for a turn
        (folder / case["file"]).write_bytes(
            model.replace(b"INST]", b"inst]") if is_first else model
        )
    tokenizer = Tokenizer(folder)
    return tokenizer, load_chat_template(folder, tokenizer.special_tokens_map)


@pytest.mark.parametrize("name", CASES)
def test_texts_and_prompts_get_the_tokens_of_mistral_common(name, tmp_path):
    case = CASES[name]
    tokenizer, template = write(tmp_path, case)
    for text, ids in zip(EXPECTED["texts"], case["texts"], strict=True):
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
    for request, ids in zip(EXPECTED["requests"], case["prompts"], strict=True):
        if ids is not None:
            variables = {"reasoning_effort": request.get("reasoning_effort")}
            text = template.render(
                request["messages"], tools=request.get("tools"), variables=variables
            )
            assert tokenizer.encode(text, add_special_tokens=False) == ids, text


def test_what_a_version_cannot_write_is_refused(tmp_path):
    with pytest.raises(InvalidRequestError, match="takes no tools"):
        write(tmp_path, CASES["tokenizer.model.v1"])[1].render(HI, tools=[{"name": "f"}])
    with pytest.raises(InvalidRequestError, match="one of none, high"):
        write(tmp_path, CASES["v15"])[1].render(HI, variables={"reasoning_effort": "low"})
    unknown = {"file": "tekken.json", "changes": {"config": TEKKEN["config"] | {"version": "v5"}}}
    with pytest.raises(InvalidRequestError, match=r"version 5.*--chat-template"):
        write(tmp_path, unknown)[1].render(HI)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab": TEKKEN["vocab"][:300]}, "default_vocab_size different tokens"),
        ({"vocab": [{"rank": 0, "token_bytes": "?"}]}, "not base64"),
        ({"vocab": None}, "not a Tekken vocabulary .vocab"),
        ({"config": TEKKEN["config"] | {"pattern": "("}}, "pattern"),
        ({"config": TEKKEN["config"] | {"version": "v13"}}, "lists no special_tokens"),
    ],
)
def test_a_damaged_tekken_file_is_named(changes, words, tmp_path):
    with pytest.raises(CheckpointError, match=f"tekken.json.*{words}"):
        write(tmp_path, {"file": "tekken.json", "changes": changes})
