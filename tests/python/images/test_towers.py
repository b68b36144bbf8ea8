"""The layouts and configs of Qwen-VL, Mistral 3 and Gemma 4 12B that no sweep covers."""

import re

import numpy as np
import pytest
from PIL import Image
from repack import FORMATS, narrowed, pack_fp8, read_tensors, repack
from support import ADAPTERS, FIXTURES, MODELS, edited_copy, read_json, reference_cases

from bench.models.tensor_files import Stored, write_tensors
from graft import LLM, CheckpointError, InvalidRequestError, LoRARequest, SamplingParams

EXACT = 1e-3  # only the order of sums differs


def error_on(folder, model, form=None, adapter=None):
    """The largest distance from transformers and PEFT, on a case with an image and the adapter."""
    cases = reference_cases(f"images/{model}")
    case = next(case for case in cases if case["adapter"] and case["form"] == form)
    prompt = {
        "prompt_token_ids": case["prompt"],
        "multi_modal_data": {
            "image": [Image.open(FIXTURES / "images" / f) for f in case["images"]]
        },
    }
    (output,) = LLM(folder, dtype="float32").generate(
        prompt,
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        lora_request=LoRARequest("a", 1, adapter or ADAPTERS / case["adapter"]),
    )
    scored = zip(output.prompt_logprobs[1:], case["prompt"][1:], strict=True)
    values = [each[token].logprob for each, token in scored][-len(case["prompt_logprobs"]) :]
    return np.abs(np.subtract(values, case["prompt_logprobs"])).max()


def renamed_copy(source, file, names, tmp_path):
    tensors = {name: narrowed(value) for name, value in read_tensors(source).items()}
    before = set(tensors)
    for pattern, replacement in names.items():
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    assert set(tensors) != before
    folder = edited_copy(source, tmp_path, {})
    write_tensors(folder / file, tensors)
    return folder


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("qwen2.5-vl", {r"^model\.": "model.language_model.", r"^visual\.": "model.visual."}),
        ("mistral3", {r"^language_model\.model": "language_model", "^": "model."}),
        (
            "gemma4-unified",
            {"embed_vision": "embed_vision.multimodal_embedder", "vision_embedder": "embed_vision"},
        ),
    ],
)
def test_a_checkpoint_may_have_the_names_that_transformers_uses_in_memory(model, names, tmp_path):
    assert (
        error_on(renamed_copy(MODELS / model, "model.safetensors", names, tmp_path), model) < EXACT
    )


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("qwen2.5-vl", {r"\.language_model\.": ".", r"model\.visual\.": "visual."}),
        (
            "mistral3",
            {r"model\.language_model": "language_model.model", r"model\.(vision|multi)": r"\1"},
        ),
        (
            "gemma4-unified",
            {r"embed_vision\.patch": "vision_embedder.patch", r"\.multimodal_embedder": ""},
        ),
    ],
)
def test_an_adapter_may_have_the_names_of_the_published_checkpoint(model, names, tmp_path):
    adapter = renamed_copy(ADAPTERS / f"{model}-all", "adapter_model.safetensors", names, tmp_path)
    assert error_on(MODELS / model, model, adapter=adapter) < EXACT


def as_published(name, tensor, form):
    """Qwen fuses its experts as [experts, inputs, outputs], and their FP8 scales likewise."""
    if ".experts." not in name:
        return None
    if form is None:
        return {name: narrowed(tensor.swapaxes(1, 2))}
    packed = [pack_fp8(expert)[0] for expert in tensor]
    codes = np.stack([each["weight"].bits.T for each in packed])
    scales = np.stack([each["weight_scale_inv"].T for each in packed])
    return {name: Stored("F8_E4M3", codes), f"{name}_scale_inv": scales}


@pytest.mark.parametrize("form", [None, "fp8"])
def test_qwen3_vl_moe_loads_with_its_experts_as_published(form, tmp_path):
    source = MODELS / "qwen3-vl-moe"
    config = read_json(source / "config.json")
    if form:
        config["quantization_config"] = FORMATS[form][1]
    folder = edited_copy(source, tmp_path, {"config.json": config})
    tensors = read_tensors(source)
    values = repack(source, tmp_path / "packed", form) if form else tensors
    stored = {}
    for name, tensor in tensors.items():
        stored |= as_published(name, tensor, form) or {name: narrowed(values[name])}
    write_tensors(folder / "model.safetensors", stored)
    assert error_on(folder, "qwen3-vl-moe", form) < EXACT


def test_deepstack_reaches_a_last_layer_that_computes_only_the_output_rows():
    """A prompt that ends in its image predicts what transformers does at that token."""
    (case,) = reference_cases("images/qwen3-vl-whole-prompt")
    image_token = read_json(MODELS / "qwen3-vl/config.json")["image_token_id"]
    end = case["prompt"].index(image_token) + case["prompt"].count(image_token)
    picture = Image.open(FIXTURES / "images" / case["images"][0])
    prompt = {"prompt_token_ids": case["prompt"][:end], "multi_modal_data": {"image": picture}}
    wanted = case["prompt"][end]
    params = SamplingParams(max_tokens=1, logprobs=0, allowed_token_ids=[wanted])
    (output,) = LLM(MODELS / "qwen3-vl", dtype="float32").generate(prompt, params)
    logprob = output.outputs[0].logprobs[0][wanted].logprob
    assert logprob == pytest.approx(case["prompt_logprobs"][end - 1], abs=EXACT)


@pytest.mark.parametrize(
    ("model", "overrides", "words"),
    [
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [2, 0]}}, "ascending"),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [0, 3]}}, "from 0 to 2"),
        ("qwen2.5-vl", {"vision_config": {"window_size": 7}}, "window_size.*8 pixels"),
        ("qwen2.5-vl", {"text_config": {"rope_parameters": {"mrope_section": [1] * 3}}}, "up to 8"),
        ("qwen2.5-vl", {"text_config": {"use_sliding_window": True}}, "use_sliding_window"),
        ("mistral3", {"vision_feature_layer": [-1, -2]}, "vision_feature_layer"),
        ("gemma4-unified", {"vision_config": {"pooling_kernel_size": 3}}, "another size"),
    ],
)
def test_a_config_that_cannot_be_honoured_names_its_key(model, overrides, words):
    with pytest.raises(CheckpointError, match=words):
        LLM(MODELS / model, hf_overrides=overrides)


def test_gemma4_12b_refuses_an_image_longer_than_its_window():
    llm = LLM(MODELS / "gemma4-unified", mm_processor_kwargs={"max_soft_tokens": 140})
    prompt = {"prompt": "<|image|>", "multi_modal_data": {"image": Image.new("RGB", (9, 9))}}
    with pytest.raises(InvalidRequestError, match=r"121 tokens.*sliding_window of 72"):
        llm.generate(prompt)


def test_mistral3_with_other_image_tokens_serves_only_text(tmp_path):
    settings = read_json(MODELS / "mistral3/processor_config.json") | {"image_end_token": "<end>"}
    folder = edited_copy(MODELS / "mistral3", tmp_path, {"processor_config.json": settings})
    with pytest.raises(CheckpointError, match=r"image_end_token.*--language-model-only"):
        LLM(folder)
    assert LLM(folder, language_model_only=True).generate("a", SamplingParams(max_tokens=1))
