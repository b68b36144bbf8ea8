"""What happens to a checkpoint's file while a model reads from it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from repack import narrowed, read_tensors
from support import ADAPTERS, LLAMA, MODELS, edited_copy, read_json, wait_until

from bench.models.tensor_files import write_tensors
from graft import LLM, GraftError, LoRARequest, SamplingParams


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


def merge_in_place(path):
    """As `cp` does with a fine-tune whose embeddings are the same."""
    tensors = read_tensors(path.parent)
    write_tensors(path, {k: narrowed(-v if "proj" in k else v) for k, v in tensors.items()})


def cut_short(path):
    os.truncate(path, path.stat().st_size - 8192)


@pytest.mark.parametrize("change", [touch, merge_in_place, cut_short])
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_what_reads_the_layers_again_gives_the_old_answer_or_names_the_file(
    dtype, change, tmp_path
):
    folder = shutil.copytree(MODELS / "qwen3.5", tmp_path / "model")
    path = folder / "model.safetensors"
    write_tensors(path, {k: narrowed(v) for k, v in read_tensors(folder).items()})
    llm = LLM(folder, dtype=dtype, enable_prefix_caching=False)

    def answer(number):
        """DoRA reads the layers as it loads, and the reference backend in every step."""
        dora = LoRARequest(str(number), number, ADAPTERS / "qwen3.5-dora-norms")
        params, lora = SamplingParams(seed=1, logprobs=2), dora if dtype == "auto" else None
        return llm.generate("a", params, lora_request=lora, use_tqdm=False)[0].outputs

    before = answer(1)
    change(path)
    if change is touch:
        assert answer(2) == before
    else:
        with pytest.raises(GraftError, match=r"model\.safetensors.*(rewritten|cut short)"):
            answer(2)


def test_a_file_that_is_cut_in_the_middle_of_a_step_is_named(tmp_path):
    path = shutil.copytree(LLAMA, tmp_path / "model") / "model.safetensors"
    llm = LLM(path.parent, dtype="float32", enable_prefix_caching=False)

    def cut_when_busy():
        wait_until(lambda: llm._model.engine.stats().num_steps > 1)
        os.truncate(path, 0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cut_when_busy)
        with pytest.raises(GraftError, match=r"model\.safetensors.*cut short"):
            llm.generate([{"prompt_token_ids": [5] * 1000}] * 200, use_tqdm=False)


@pytest.mark.parametrize("share", [0, 1])
def test_a_quantized_embedding_table_outlives_its_file(share, tmp_path):
    tensors = {name: narrowed(values) for name, values in read_tensors(LLAMA).items()}
    table = "model.embed_tokens"
    rows, cols = tensors.pop(f"{table}.weight").bits.shape
    codes = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, cols // 8), np.int32)
    tensors |= {
        f"{table}.weight_packed": codes,
        f"{table}.weight_scale": np.full((rows, 1), 0.25, np.float32),
        f"{table}.weight_shape": np.int32([rows, cols]),
    }
    group = {"targets": ["Embedding"], "weights": {"num_bits": 4, "strategy": "channel"}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = read_json(LLAMA / "config.json")
    config["quantization_config"] = scheme | {"config_groups": {"group_0": group}}
    path = edited_copy(LLAMA, tmp_path, {"config.json": config}) / "model.safetensors"
    write_tensors(path, tensors)
    llm, params = LLM(tmp_path, enable_prefix_caching=False), SamplingParams(seed=1, logprobs=2)
    before = llm.generate("a", params, use_tqdm=False)[0].outputs
    path.write_bytes(bytes(path.stat().st_size * share))
    assert llm.generate("a", params, use_tqdm=False)[0].outputs == before
