import random

import pytest
from support import TOKENIZERS, read_json, tokenizer_folder

from graft.text.detokenizer import Detokenizer
from graft.text.tokenizer import Tokenizer

CASES = read_json(TOKENIZERS / "expected-ids.json")
WORDS = ["The", " mill", "  ", " ", "\n", "é", "🦜", "你好", "안", "12", "</s>", "<s>", "<think>"]


def pieces_of(tokenizer, prompt, ids, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["json-as-stored", "json-llama", "spm-mistral", "spm-unigram"])
def test_any_text_streams_as_it_decodes(name, skip, tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES[name], tmp_path))
    rng = random.Random(1)
    for _ in range(200):
        texts = ["".join(rng.choices(WORDS, k=rng.randrange(size))) for size in (3, 12)]
        prompt, ids = tokenizer.encode(texts[0]), tokenizer.encode(texts[1], False)
        streamed = "".join(pieces_of(tokenizer, prompt, ids, skip))
        assert tokenizer.decode(prompt, skip) + streamed == tokenizer.decode(prompt + ids, skip)


@pytest.mark.parametrize("skip", [True, False])
def test_any_ids_stream_as_they_decode(skip, tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES["json-as-stored"], tmp_path))
    rng = random.Random(2)
    for _ in range(1000):
        # Some ids lie beyond the tokenizer, as they do in a padded vocabulary.
        ids = rng.choices(range(380), k=rng.randrange(20))
        assert "".join(pieces_of(tokenizer, [], ids, skip)) == tokenizer.decode(ids, skip)


@pytest.mark.parametrize("name", ["json-as-stored", "spm-llama"])
def test_only_bytes_that_never_complete_are_replaced(name, tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES[name], tmp_path))
    prompt, parrot = tokenizer.encode("The"), tokenizer.encode("🦜")[-4:]
    assert pieces_of(tokenizer, prompt, parrot) == ["", "", "", "🦜", ""]
    assert pieces_of(tokenizer, prompt, parrot[:3]) == ["", "", "", "\ufffd"]
    assert "".join(pieces_of(tokenizer, prompt, parrot[-1:] + parrot)) == "\ufffd🦜"


def test_a_tokens_text_keeps_its_leading_space(tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES["spm-llama"], tmp_path))
    assert "".join(map(tokenizer.token_text, tokenizer.encode("the boat", False))) == " the boat"
