import asyncio
import base64
import re

import numpy as np
import pytest
from PIL import Image
from repack import read_tensors
from support import FIXTURES, MODELS, Server, edited_copy, read_json

from bench.models.tensor_files import write_tensors
from graft import LLM, SamplingParams
from graft.errors import InvalidRequestError, OptionError

FILE = FIXTURES / "images/wide.png"
PICTURE = Image.open(FILE).copy()
URL = "data:image/png;base64," + base64.b64encode(FILE.read_bytes()).decode()
PART = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
QWEN = MODELS / "qwen3.5"
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
GREEDY = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
VARIANTS = read_json(FIXTURES / "vision/variants.json")["cases"]


@pytest.fixture(scope="module")
def qwen():
    return LLM(QWEN, limit_mm_per_prompt={"image": 3}, allowed_local_media_path=FILE.parent)


def turn(*parts):
    return [{"role": "user", "content": list(parts)}]


def answer(outputs):
    (output,) = outputs
    return output.prompt_token_ids, output.outputs[0].cumulative_logprob


def generate(llm, prompt, images=PICTURE, params=GREEDY, **rest):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return llm.generate({key: prompt, "multi_modal_data": {"image": images}} | rest, params)


@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: str(case["config"] or case["kwargs"]))
def test_a_variant_of_a_tower_matches_transformers(case, tmp_path):
    folder = MODELS / case["model"]
    if case["dropped"]:
        kept = {k: v for k, v in read_tensors(folder).items() if not re.search(case["dropped"], k)}
        folder = edited_copy(folder, tmp_path, {})
        write_tensors(folder / "model.safetensors", kept)
    llm = LLM(
        folder, dtype="float32", hf_overrides=case["config"], mm_processor_kwargs=case["kwargs"]
    )
    ids = llm.get_tokenizer().encode(case["text"], add_special_tokens=False)
    (output,) = generate(llm, ids, params=SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert len(output.prompt_token_ids) == case["num_tokens"]
    scored = list(zip(output.prompt_logprobs, output.prompt_token_ids, strict=True))[-8:]
    assert [at[i].logprob for at, i in scored] == pytest.approx(case["logprobs"], abs=1e-3)


def test_every_spelling_of_a_part_gives_one_answer(qwen):
    parts = [
        PART,
        {"image_url": URL, "uuid": "a"},
        {"type": "image_url", "image_url": {"url": FILE.as_uri()}},
        {"type": "input_image", "image_url": URL},
        {"type": "image_pil", "image_pil": PICTURE},
        {"image_pil": PICTURE},
        {"type": "image", "image": np.asarray(PICTURE)},
        {"type": "image", "url": URL},
    ]
    first, *others = [answer(qwen.chat(turn(part, "what?"), GREEDY)) for part in parts]
    assert others == [first] * len(others)
    upturned = answer(qwen.chat(turn({"image_pil": PICTURE.rotate(180)}, "what?"), GREEDY))
    assert upturned[0] == first[0]
    assert upturned[1] != first[1]


@pytest.mark.parametrize(
    ("model", "marker"),
    [
        ("qwen3.5", PLACEHOLDER),
        ("llama4", "<|image|>"),
        ("internvl-chat", "<image>"),
        ("gemma3", "<start_of_image>"),
        ("mistral3", "[IMG]"),
    ],
)
def test_text_ids_and_expanded_ids_give_one_answer(model, marker):
    llm, text, images = LLM(MODELS / model), f"a\n{marker}\nb{marker}", [PICTURE, FILE.read_bytes()]
    expected = answer(generate(llm, text, images))
    assert answer(generate(llm, llm.get_tokenizer().encode(text), images)) == expected
    assert answer(generate(llm, expected[0], images)) == expected


def test_ids_that_no_text_gives_are_kept(qwen):
    encode = qwen.get_tokenizer().encode
    letters = [i for letter in " the" for i in encode(letter, False)]
    assert letters != encode(" the", False)
    image_ids = answer(generate(qwen, encode(PLACEHOLDER, False)))[0]
    assert answer(generate(qwen, letters + encode(PLACEHOLDER, False)))[0] == letters + image_ids


def test_settings_of_one_request(qwen):
    def run(**kwargs):
        return answer(generate(qwen, PLACEHOLDER + "a" * 40, mm_processor_kwargs=kwargs))

    usual, darker = run(), run(image_mean=0.9)
    assert darker[0] == usual[0]
    assert darker[1] != usual[1], "the prefix cache took one image for the other"
    assert len(run(max_pixels=256)[0]) < len(usual[0])
    with pytest.raises(InvalidRequestError, match="'do_pan_and_scan' is not a setting"):
        run(do_pan_and_scan=True)
    with pytest.raises(OptionError, match="'max_pixel' is not a setting"):
        LLM(QWEN, mm_processor_kwargs={"max_pixel": 256})


STRINGS_ONLY = "{{ '[' + messages[0].content + ']' }}"
DROPS_IMAGES = "[{% for part in messages[0].content %}{{ part.text }}{% endfor %}]"


@pytest.mark.parametrize(
    ("options", "parts", "expected"),
    [
        ({"chat_template": STRINGS_ONLY}, ["a", PART, "b", PART], "[@\n@\na\nb]"),
        ({"chat_template": STRINGS_ONLY}, [PART, f"a {PLACEHOLDER}", PART], "[@\na @]"),
        ({"chat_template": STRINGS_ONLY}, [PART], "[@]"),
        ({"chat_template": DROPS_IMAGES}, ["a", PART], "[@\na]"),
        ({}, ["a", PART, "b"], "a@b"),
        ({"chat_template_content_format": "string"}, ["a", PART, "b"], "@\na\nb"),
    ],
)
def test_where_a_template_puts_images(qwen, options, parts, expected):
    (output,) = qwen.chat(turn(*parts), GREEDY, **options)
    assert expected in output.prompt.replace(PLACEHOLDER, "@")


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([PART] * 4, "at most 3.*--limit-mm-per-prompt"),
        ([PART, "<|image_pad|>"], "2 times, but comes with 1"),
        (["a", {"image_url": "data:;base64,AAAA"}], r"content\[1\].image_url is not a PNG"),
        ([{"type": "image_url"}], "must hold an image's URL"),
        ([{"type": "image_url", "image_url": {"url": 5}}], "must hold an image's URL"),
        ([{"type": "video_url", "video_url": {"url": URL}}], "'video_url'.* not supported"),
        ([{"input_audio": {"data": ""}}], "'input_audio'.* not supported"),
        ([{"type": "image_embeds"}], "'image_embeds'.* not supported"),
    ],
)
def test_a_refused_chat(qwen, parts, words):
    with pytest.raises(InvalidRequestError, match=words):
        qwen.chat(turn(*parts), GREEDY)


def test_a_refused_prompt(qwen):
    for words, prompt, rest in [
        ("0 times, but comes with 1", "a", {}),
        ("'video', which is not supported", "a", {"multi_modal_data": {"video": [PICTURE]}}),
        ("must be like", "a", {"multi_modal_data": [PICTURE]}),
        ("maximum context length", PLACEHOLDER, {"mm_processor_kwargs": {"size": 10**5}}),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            generate(qwen, prompt, **rest)
    with pytest.raises(InvalidRequestError, match="truncate"):
        generate(qwen, PLACEHOLDER, params=SamplingParams(truncate_prompt_tokens=4))
    with pytest.raises(InvalidRequestError, match="out of the text"):
        generate(LLM(MODELS / "gemma3"), "<start_of_image><image_soft_token>")


def test_a_marker_without_images_is_an_ordinary_token(qwen):
    assert len(qwen.chat(turn(PLACEHOLDER), GREEDY)[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("llama", {}, "no vision tower"),
        ("qwen3.5", {"language_model_only": True}, "--language-model-only"),
        ("qwen3.5", {"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt"),
    ],
)
def test_a_model_without_a_tower_says_why(model, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        LLM(MODELS / model, **options).chat(turn(PART), GREEDY)


def test_llm_takes_images_inside_an_event_loop(qwen):
    async def as_in_a_notebook():
        return answer(generate(qwen, PLACEHOLDER))

    assert asyncio.run(as_in_a_notebook()) == answer(generate(qwen, PLACEHOLDER))


def test_the_server_answers_as_llm_does(qwen):
    messages = turn({"type": "text", "text": "what?"}, PART)
    ids, logprob = answer(qwen.chat(messages, GREEDY))
    with Server(QWEN) as server:
        reply = server.post(
            "chat/completions", messages=messages, max_tokens=2, temperature=0, logprobs=True
        )
        assert reply["usage"]["prompt_tokens"] == len(ids)
        assert sum(t["logprob"] for t in reply["choices"][0]["logprobs"]["content"]) == logprob
        assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == ids
        itself = {"image_url": f"http://127.0.0.1:{server.address[1]}/health"}
        refusal = server.http.post("/v1/chat/completions", json={"messages": turn(itself)})
        assert refusal.status_code == 400
        assert "not public" in refusal.json()["error"]["message"]
