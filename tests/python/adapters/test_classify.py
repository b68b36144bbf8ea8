import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from made_adapters import R8, answer, base_tensor, load, updatable_server, variant
from support import LLAMA, reference_cases

from graft import LLM, InvalidRequestError, LoRARequest, PoolingParams

HEAD = base_tensor("lm_head.weight")
MOODS = {"id2label": {"2": "glad", "0": "sad", "1": "<b>calm</b>"}}


def classifier(folder, head, config=None):
    files = {"config.json": config} if config else {}
    tensors = {"score.weight": head}
    return variant(folder, tensors, files, task_type="SEQ_CLS", modules_to_save=["score"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifiers")
    variant(root / "writer")
    classifier(root / "mood", HEAD[:3], MOODS)
    classifier(root / "unnamed", HEAD[3:5])
    classifier(root / "single", HEAD[:1])
    classifier(root / "tags", HEAD[:3], {"problem_type": "multi_label_classification"})
    classifier(root / "stars", HEAD[:1], {"problem_type": "regression"})
    return root


@pytest.fixture(scope="module")
def served(folder):
    with updatable_server("--lora-dir", folder) as server:
        yield server


def classify(server, model, **body):
    response = server.http.post("/classify", json={"model": model, **body})
    assert response.status_code == 200, response.text
    return response.json()


def probs(server, model, **body):
    return classify(server, model, **{"input": "A text"} | body)["data"][0]["probs"]


def test_the_models_own_head_as_a_score_head_gives_transformers_probabilities(tmp_path):
    case = next(case for case in reference_cases("llama") if case["adapter"] == R8.name)
    lengths = range(1, len(case["prompt"]), 7)
    outputs = LLM(LLAMA, dtype="float32").classify(
        [{"prompt_token_ids": case["prompt"][:length]} for length in lengths],
        lora_request=LoRARequest("head", 1, classifier(tmp_path, HEAD)),
    )
    got = [o.outputs.probs[case["prompt"][n]] for o, n in zip(outputs, lengths, strict=True)]
    wanted = [case["prompt_logprobs"][length - 1] for length in lengths]
    assert list(map(math.log, got)) == pytest.approx(wanted, abs=1e-3)


def test_the_reply_has_vllms_shape_and_the_adapters_own_labels(served, llm, folder):
    texts = ["One", "Two or three", "Four"]
    reply = classify(served, "mood", input=texts)
    outputs = llm.classify(texts, lora_request=LoRARequest("mood", 1, folder / "mood"))
    assert (reply["object"], reply["model"], reply["id"][:9]) == ("list", "mood", "classify-")
    assert reply["usage"]["prompt_tokens"] == sum(len(o.prompt_token_ids) for o in outputs)
    for index, (item, output) in enumerate(zip(reply["data"], outputs, strict=True)):
        scores = output.outputs.probs
        label = MOODS["id2label"][str(scores.index(max(scores)))]
        assert item == {"index": index, "label": label, "probs": scores, "num_classes": 3}
        assert output.outputs.label == label
    (item,) = classify(served, "unnamed", input="One")["data"]
    assert (item["label"], item["num_classes"]) == (None, 2)


def test_the_activation_suits_the_kind_of_head(served, llm, folder):
    logits = probs(served, "mood", use_activation=False)
    sigmoids = [1 / (1 + math.exp(-logit)) for logit in logits]
    total = sum(map(math.exp, logits))
    assert probs(served, "mood") == pytest.approx([math.exp(logit) / total for logit in logits])
    assert probs(served, "tags") == pytest.approx(sigmoids)
    assert probs(served, "single") == pytest.approx(sigmoids[:1])
    assert probs(served, "stars") == pytest.approx(logits[:1])
    lora, raw = LoRARequest("mood", 1, folder / "mood"), PoolingParams(use_activation=False)
    assert llm.classify("A text", lora_request=lora, pooling_params=raw)[0].outputs.probs == logits


def test_ids_messages_and_truncation(served):
    tokenizer, messages = served.model.tokenizer, [{"role": "user", "content": "Hello"}]
    assert probs(served, "mood", input=tokenizer.encode("A text")) == probs(served, "mood")
    text = served.model.chat_template.render(messages, add_generation_prompt=False)
    assert probs(served, "mood", input=None, messages=messages) == probs(
        served, "mood", input=text, add_special_tokens=False
    )
    longest = [7] * served.model.max_model_len
    assert probs(served, "mood", input=[*longest, 8], truncate_prompt_tokens=-1) == probs(
        served, "mood", input=longest
    )


def test_classifiers_and_generators_share_steps_unchanged(served):
    def run(name):
        return answer(served, name) if name in ("base", "writer") else probs(served, name)

    names = ["mood", "writer", "unnamed", "base"] * 4
    alone = list(map(run, names))
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(run, names)) == alone


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/classify", {"model": "writer", "input": "a"}, "score head"),
        ("/classify", {"input": "a"}, "score head"),
        ("/classify", {"model": "mood"}, "either input or messages"),
        ("/classify", {"model": "mood", "input": []}, "empty"),
        ("/classify", {"model": "mood", "input": 5}, "input"),
        ("/classify", {"model": "mood", "input": [7] * 1025}, "maximum context length"),
        ("/v1/completions", {"model": "mood", "prompt": "a"}, "cannot generate"),
    ],
)
def test_bad_requests(served, route, body, words):
    response = served.http.post(route, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_labels_that_do_not_fit_the_head_are_refused(served, tmp_path):
    assert "id2label" in load(served, "odd", classifier(tmp_path, HEAD[:2], MOODS)).text


def test_llm_needs_a_score_head(llm):
    with pytest.raises(InvalidRequestError, match="score head"):
        llm.classify("a")
