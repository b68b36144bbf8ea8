"""GGUF projector files, as llama.cpp's converter writes them, against transformers and PEFT."""

import logging
import struct

import gguf_patches
import numpy as np
import pytest
from gguf_patches import TOWER_PATCHES, model_of
from PIL import Image
from support import ADAPTERS, FIXTURES, MODELS, read_json, reference_cases

from graft import (
    LLM,
    CheckpointError,
    EngineArgs,
    InvalidRequestError,
    LoRARequest,
    SamplingParams,
    _core,
)

EXACT = 1e-3  # only the order of sums differs
EXACTLY = {"dtype": "float32", "num_threads": 1}
SCORE = SamplingParams(max_tokens=1, prompt_logprobs=0)
QWEN = {"min_pixels": 256, "max_pixels": 1536}
GEMMA4 = {"max_soft_tokens": 70}
# Where a tiny model differs from the published ones in a value that no file holds: the processor's
# settings, and the config's keys.
UNSTORED = {
    "gemma3": ({}, "query_pre_attn_scalar layer_types"),
    "gemma4": (GEMMA4, "use_bidirectional_attention"),
    "gemma4-unified": (GEMMA4, ""),
    "internvl-chat": ({}, ""),
    "llama4": ({"max_patches": 6}, "attention_chunk_size attn_scale floor_scale no_rope_layers"),
    "mistral3": ({}, ""),
    "qwen2-vl": (QWEN, ""),
    "qwen2.5-vl": (QWEN, ""),
    "qwen3-vl": (QWEN, ""),
    "qwen3-vl-moe": (QWEN, ""),
    "qwen3.5": (QWEN, ""),
}


def options_for(model):
    settings, keys = UNSTORED[model]
    config = read_json(MODELS / model / "config.json")
    overrides = {key: config["text_config"][key] for key in keys.split()}
    if model == "qwen2.5-vl":
        overrides["vision_config"] = {"window_size": config["vision_config"]["window_size"]}
    return {"mm_processor_kwargs": settings, "hf_overrides": overrides} | EXACTLY


def unpack(name, folder):
    return gguf_patches.unpack(name, folder, TOWER_PATCHES)


def files_of(name, folder):
    """The language model, and the projector in a folder where it is not found by itself."""
    (folder / "apart").mkdir(exist_ok=True)
    return unpack(f"{model_of(name)}+vocabulary", folder), unpack(name, folder / "apart")


def serve(name, folder):
    text, projector = files_of(name, folder)
    return LLM(text, mmproj=projector, **options_for(model_of(name)))


def plain_cases(model):
    return [case for case in reference_cases(f"images/{model}") if not case["form"]]


def scores(llm, case, adapter=None):
    """For a chat, so that the image tokens are graft's own."""
    first, *rest = ({"type": "text", "text": text} for text in case["texts"])
    content = [first]
    for file, text in zip(case["images"], rest, strict=True):
        content += [
            {"type": "image_pil", "image_pil": Image.open(FIXTURES / "images" / file)},
            text,
        ]
    adapter = adapter or (case["adapter"] and ADAPTERS / case["adapter"])
    request = LoRARequest(adapter.name, 1, adapter) if adapter else None
    (output,) = llm.chat([{"role": "user", "content": content}], SCORE, lora_request=request)
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    values = [each[token].logprob for each, token in pairs]
    return output.prompt_token_ids, values[-len(case["prompt_logprobs"]) :]


def check(llm, case, adapter=None):
    prompt, values = scores(llm, case, adapter)
    assert prompt == case["prompt"]
    assert np.abs(np.subtract(values, case["prompt_logprobs"])).max() < EXACT


def edit(file, old, new):
    data = file.read_bytes()
    assert old in data
    assert len(old) == len(new)
    file.write_bytes(data.replace(old, new))


@pytest.mark.parametrize(
    "name",
    [*(f"{model}+mmproj" for model in UNSTORED), "gemma3+mmproj-old", "qwen2-vl+mmproj-old"],
)
def test_images_match_transformers_with_and_without_an_adapter_on_the_tower(name, tmp_path):
    llm = serve(name, tmp_path)
    for case in plain_cases(model_of(name)):
        check(llm, case)


@pytest.mark.parametrize("name", ["qwen2.5-vl+mmproj-q8_0", "mistral3+mmproj-q8_0"])
def test_a_quantized_projector_has_the_values_that_the_gguf_package_reads(name, tmp_path):
    (case,) = read_json(TOWER_PATCHES / f"{name}.json")["cases"]
    check(serve(name, tmp_path), case)


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("family-peft/tower-*")), ids=lambda f: f.name
)
def test_adapters_may_change_a_towers_kernels_and_norms(folder, tmp_path):
    case = read_json(folder / "expected.json")
    case |= {"images": [case["image"]], "prompt_logprobs": case["logprobs"]}
    given = {"hf_config_path": MODELS / case["model"]}
    text, projector = files_of(f"{case['model']}+mmproj", tmp_path)
    check(LLM(text, mmproj=projector, **given, **EXACTLY), case, folder)


def test_a_given_config_chooses_transformers_layout_of_internvl(tmp_path):
    text, projector = files_of("internvl-hf+mmproj", tmp_path)
    llm = LLM(text, mmproj=projector, hf_config_path=MODELS / "internvl-hf", **EXACTLY)
    for case in plain_cases("internvl-hf"):
        check(llm, case)


def test_gemma3_takes_images_though_its_vocabulary_ends_before_the_image_token(tmp_path):
    text, projector = files_of("gemma3+mmproj", tmp_path)
    edit(text, b"<image_soft_token>", b"<unused_token_999>")
    llm = LLM(text, mmproj=projector, **options_for("gemma3"))
    case = plain_cases("gemma3")[0]
    prompt, values = scores(llm, case)
    pad = llm.get_tokenizer().encode("<pad>", add_special_tokens=False)[0]
    image_token = read_json(MODELS / "gemma3/config.json")["image_token_index"]
    assert prompt == [pad if token == image_token else token for token in case["prompt"]]
    after = -prompt[::-1].index(pad)
    assert values[after:] == pytest.approx(case["prompt_logprobs"][after:], abs=EXACT)


def info_of(model, **arguments):
    args = EngineArgs(model=model, dtype="float32", max_model_len=16, max_num_seqs=1, **arguments)
    return _core.Engine(args.engine_options(model)).info


def test_the_projector_beside_the_model_that_fits_it_is_used(tmp_path, caplog):
    text = unpack("qwen3.5+vocabulary", tmp_path)
    for model in ("qwen3.5", "qwen3-vl", "gemma3"):
        unpack(f"{model}+mmproj", tmp_path)
    with caplog.at_level(logging.INFO, "graft"):
        llm = LLM(text, **options_for("qwen3.5"))
    assert "Images go through qwen3.5+mmproj.gguf" in caplog.text
    assert "max_pixels = 16777216" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    check(llm, plain_cases("qwen3.5")[0])
    assert info_of(text, language_model_only=True).image_tokens is None


def test_none_is_used_if_several_fit_or_the_one_is_broken(tmp_path):
    text = unpack("gemma3+vocabulary", tmp_path)
    first, second = (unpack(name, tmp_path) for name in ("gemma3+mmproj", "gemma3+mmproj-old"))
    info = info_of(text)
    assert info.image_tokens is None
    assert "Choose one with --mmproj" in info.warnings[0]
    second.unlink()
    first.write_bytes(first.read_bytes()[:-1000])
    info = info_of(text)
    assert info.image_tokens is None
    assert "truncated" in info.warnings[0]


def test_an_image_without_a_projector_names_the_flag(tmp_path):
    llm = LLM(unpack("gemma3+vocabulary", tmp_path), dtype="float32")
    with pytest.raises(InvalidRequestError, match="--mmproj"):
        scores(llm, plain_cases("gemma3")[0])


def test_audio_is_skipped_with_a_reason(tmp_path):
    text, projector = files_of("gemma4-unified+mmproj", tmp_path)
    notes = info_of(text, mmproj=projector).notes
    assert "Skipped 'mm.a.input_projection.weight' because graft takes no audio." in notes


@pytest.mark.parametrize(
    ("model", "projector", "words"),
    [
        ("gemma3", "qwen2-vl+mmproj", "qwen2vl_merger, is not for the architecture gemma3"),
        ("qwen3-vl", "qwen3-vl-moe+mmproj", "96 wide and the model's are 64"),
        ("qwen3.5", "qwen3-vl+mmproj", "2 DeepStack mergers for the model's 0"),
        ("gemma3", "gemma4+vocabulary", "no projector"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(model, projector, words, tmp_path):
    text = unpack(f"{model}+vocabulary", tmp_path)
    with pytest.raises(CheckpointError, match=words):
        info_of(text, mmproj=unpack(projector, tmp_path))


def sized(key, value):
    return key + struct.pack("<II", 4, value)  # the type is uint32


@pytest.mark.parametrize(
    ("model", "old", "new", "words"),
    [
        ("llama4", b"\0llama4", b"\0phi4mm", "projector_type' is 'phi4mm'"),
        ("llama4", b"v.pre_ln.", b"v.pre_xx.", "mmproj.gguf: tensor 'v.pre_ln' is missing"),
        ("llama4", sized(b"block_count", 2), sized(b"block_count", 1), r"v\.blk\.1\..*no tensor"),
        ("qwen3.5", sized(b"patch_size", 4), sized(b"patch_size", 8), "v.patch_embd.*has shape"),
        ("mistral3", b"mm.patch_merger", b"mm.patch_xxxxxx", "Pixtral 12B"),
    ],
)
def test_a_projector_that_graft_cannot_run_names_the_cause(model, old, new, words, tmp_path):
    text, projector = files_of(f"{model}+mmproj", tmp_path)
    edit(projector, old, new)
    with pytest.raises(CheckpointError, match=words):
        info_of(text, mmproj=projector)


def test_a_text_model_of_the_same_width_does_not_fit(tmp_path):
    text, projector = files_of("internvl-chat+mmproj", tmp_path)
    edit(text, b"<IMG_CONTEXT>", b"<other_token>")
    with pytest.raises(CheckpointError, match="has no token <IMG_CONTEXT>"):
        info_of(text, mmproj=projector)
