"""What happens to a checkpoint's file while a model reads its embeddings from it."""

import os
import shutil

import pytest
from support import LLAMA

from graft import LLM, GraftError, SamplingParams


@pytest.fixture
def served(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "model")
    llm = LLM(folder, enable_prefix_caching=False)

    def answer():
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
        return llm.generate({"prompt_token_ids": [5, 200, 383]}, params, use_tqdm=False)[0].outputs

    return folder / "model.safetensors", answer


def replace_by_renaming(path):
    path.with_suffix(".new").write_bytes(bytes(path.stat().st_size))
    path.with_suffix(".new").replace(path)


def touch(path):
    os.utime(path, (1, 1))


@pytest.mark.parametrize("change", [replace_by_renaming, touch, os.remove])
def test_answers_stay_the_same(served, change):
    path, answer = served
    before = answer()
    change(path)
    assert answer() == before


@pytest.mark.parametrize(("share", "words"), [(0, "cut short"), (1, "rewritten")])
def test_a_file_that_is_overwritten_is_named(served, share, words):
    path, answer = served
    path.write_bytes(bytes(path.stat().st_size * share))
    with pytest.raises(GraftError, match=rf"model\.safetensors.*{words}"):
        answer()
