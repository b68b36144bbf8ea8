import pytest
from gguf_vocabularies import write_gguf
from support import TOKENIZERS, read_json, tokenizer_folder, write_files

from graft import CheckpointError
from graft.text.framing import longest_first
from graft.text.tokenizer import Tokenizer

CASES = read_json(TOKENIZERS / "expected-encoders.json")
INPUTS = CASES.pop("inputs")
TEXTS = INPUTS["texts"]


def check(tokenizer, case):
    frame, bare = tokenizer.frame, tokenizer.encode_bare(TEXTS)
    room = INPUTS["lengths"][0] - frame.size
    for i in range(len(TEXTS)):
        assert tokenizer.encode(TEXTS[i]) == frame.around(bare[i], []) == case["ids"][i]
        assert frame.around(bare[i][:room], []) == case["cut"][i]
    frame, ids, types = tokenizer.pair_frame, [], []
    for length in (1000, *INPUTS["lengths"]):
        for first, second in map(tokenizer.encode_bare, INPUTS["pairs"]):
            sizes = longest_first(len(first), len(second), length - frame.size)
            ids.append(frame.around(first[: sizes[0]], second[: sizes[1]]))
            types.append(frame.token_types(*sizes))
    assert (ids, types) == (case["pair_ids"], case["pair_types"])


@pytest.mark.parametrize("name", CASES)
def test_texts_pairs_and_truncation_equal_transformers(name, tmp_path):
    check(Tokenizer(tokenizer_folder(CASES[name], tmp_path)), CASES[name])


def test_word_pieces_in_a_gguf_file(tmp_path):
    pieces = (TOKENIZERS / "vocab.txt").read_text("utf-8").split()
    stored = [one[2:] if one.startswith("##") else f"\u2581{one}" for one in pieces[5:]]
    fields = {
        "model": "bert",
        "tokens": pieces[:5] + stored,
        "token_type": [3] * 5 + [1] * len(stored),
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "seperator_token_id": 3,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    path = write_gguf(tmp_path / "a.gguf", metadata | {"general.architecture": "bert"})
    check(Tokenizer(path), CASES["txt-no-config"])


@pytest.mark.parametrize("name", ["txt-uncased", "merges-roberta", "spm-xlm-roberta"])
@pytest.mark.parametrize(
    "text", ["The miller's boat. " * 2000, " " * 9000 + "a b", "r" * 9000 + " a"]
)
def test_the_start_of_a_long_text_has_the_whole_texts_ids(name, text, tmp_path):
    tokenizer = Tokenizer(tokenizer_folder(CASES[name], tmp_path))
    (start,), whole = tokenizer.encode_bare([text], 20), tokenizer.encode(text, False)
    assert start[:21] == whole[:21]
    assert len(start) < 2000


def test_lowering_the_case_keeps_special_tokens(tmp_path):
    cased = Tokenizer(tokenizer_folder(CASES["txt-cased"], tmp_path))
    assert cased.lowercased.encode("The BOAT[SEP]") == cased.encode("the boat[SEP]")
    assert cased.encode("The BOAT") != cased.encode("the boat")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"vocab.txt": "a\nb\n"}, r"lacks '\[UNK\]', which is the unk_token"),
        ({"vocab.txt": ""}, "vocab.txt: "),
        ({"config.json": {}}, "vocab.txt for tokenizer_class BertTokenizer"),
    ],
)
def test_a_broken_file_is_named(files, words, tmp_path):
    write_files(tokenizer_folder(CASES["txt-no-config"], tmp_path), files)
    with pytest.raises(CheckpointError, match=words):
        Tokenizer(tmp_path)
