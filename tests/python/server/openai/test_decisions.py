import base64

import openai
import pytest
from openai.types import Decision
from support import ADAPTERS, FIXTURES, LLAMA, MODELS, Server, read_json, scrape

from graft.server.openai import decisions

EXPECTED = read_json(FIXTURES / "searches.json")
PREDICATE = {"type": "predicate", "name": "complaint", "instructions": "Is it a complaint?"}
CHOICES = [{"value": "sales"}, {"value": "shipping", "description": "parcels"}, {"value": False}]
CHOICE = {"type": "choice", "instructions": "Who handles it?", "choices": CHOICES}
LEVELS = [{"label": "low"}, {"label": "high", "description": "today"}]
SCORE = {"type": "score", "name": "urgency", "instructions": "How urgent is it?", "levels": LEVELS}


@pytest.fixture(scope="module")
def exact():
    modules = [f"llama-r8={ADAPTERS / 'llama-r8'}", f"head={FIXTURES / 'peft/classifier'}"]
    with Server(LLAMA, "--dtype", "float32", "--lora-modules", *modules) as server:
        yield server


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the route makes."""
    texts, make_prompt = [], decisions.make_prompt

    def record(model, text, *rest):
        texts.append(text)
        return make_prompt(model, text, *rest)

    monkeypatch.setattr(decisions, "make_prompt", record)
    return texts


def decide(server, **fields):
    fields = {"model": "base", "input": EXPECTED["input"], "questions": [PREDICATE]} | fields
    reply = server.client.decisions.with_raw_response.create(**fields)
    return Decision.model_validate_json(reply.text, strict=True)


@pytest.mark.parametrize("model", EXPECTED["decisions"])
def test_the_answers_follow_from_transformers_probabilities(exact, model):
    reply = decide(exact, model=model, questions=[PREDICATE, CHOICE, SCORE])
    (yes, no), options, levels = EXPECTED["decisions"][model]
    predicate, choice, score = reply.answers
    assert [answer.name for answer in reply.answers] == ["complaint", None, "urgency"]
    assert predicate.probability == pytest.approx(yes / (yes + no), rel=1e-3)
    for answer, wanted in [(choice, options), (score, levels)]:
        shares = [one / sum(wanted) for one in wanted]
        assert [one.probability for one in answer.probabilities] == pytest.approx(shares, rel=1e-3)
        assert answer.confidence == pytest.approx(max(wanted), rel=1e-3)
    assert [one.value for one in choice.probabilities] == ["sales", "shipping", False]
    assert choice.choice == CHOICES[options.index(max(options))]["value"]
    assert [(one.value, one.label) for one in score.probabilities] == [(0, "low"), (1, "high")]
    assert score.score == pytest.approx(levels[1] / sum(levels), rel=1e-3)
    assert (reply.model, reply.usage.output_tokens) == (model, 3)


def test_questions_share_the_input_in_the_cache_and_are_counted(exact):
    before = scrape(exact)("vllm:prompt_tokens_total")
    text = "word " * 100
    usage = decide(
        exact, input=text, questions=[PREDICATE, CHOICE], extra_body={"cache_salt": "a"}
    ).usage
    assert usage.input_tokens == scrape(exact)("vllm:prompt_tokens_total") - before
    assert usage.input_tokens_details.cached_tokens >= len(exact.model.tokenizer.encode(text)) - 16


def test_every_kind_of_input_reaches_the_prompt_in_order(exact, prompts):
    data = {"type": "input_json", "data": {"é": 1}}
    items = [
        {"role": "developer", "content": "Be fair."},
        {"role": "user", "content": [{"type": "input_text", "text": "Look:"}, data]},
        {"type": "function_call", "call_id": "c1", "name": "track", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "lost"},
        {"type": "custom_tool_call", "call_id": "c2", "name": "sh", "input": "ls"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    decide(exact, input=items, questions=[PREDICATE | {"instructions": [data]}])
    assert (
        '[developer]\nBe fair.\n\n[user]\nLook:\n{"é": 1}\n\n[call c1 of track]\n{}\n\n'
        "[result of call c1]\nlost\n\n[call c2 of sh]\nls\n\n[assistant]\nNo.\n\n"
        '{"é": 1}\nReply with'
    ) in prompts[0]


def test_an_image_changes_the_answer(exact):
    def looking_at(name):
        data = base64.b64encode((FIXTURES / "images" / name).read_bytes()).decode()
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
        return [{"role": "user", "content": [part]}]

    with Server(MODELS / "qwen3.5") as server:
        first, second = (decide(server, input=looking_at(one)) for one in ("wide.png", "tall.png"))
    assert first.answers[0].probability != second.answers[0].probability
    with pytest.raises(openai.BadRequestError, match=r"Part 0 of input\[0\] is an image"):
        decide(exact, input=looking_at("wide.png"))


@pytest.mark.parametrize(
    ("parser", "opening", "ending"),
    [
        ("qwen3", "<think>", "<think></think>\n\n"),
        ("qwen3", "{{ enable_thinking }}", "False"),
        ("openai_gptoss", "<|start|>assistant", "assistant<|channel|>final<|message|>"),
    ],
)
def test_a_reasoning_model_is_made_to_answer_at_once(prompts, parser, opening, ending):
    template = "{{ messages[0].content }}\n" + opening
    with Server(LLAMA, "--reasoning-parser", parser, "--chat-template", template) as server:
        decide(server, questions=[SCORE])
    assert prompts[0].endswith(ending)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"questions": []}, "at least 1"),
        ({"questions": [PREDICATE] * 65}, "at most 64"),
        ({"questions": [CHOICE | {"choices": [{"value": str(i)} for i in range(27)]}]}, "most 26"),
        ({"questions": [CHOICE | {"choices": CHOICES[:1] * 2}]}, "must all differ"),
        ({"questions": [SCORE | {"levels": LEVELS * 6}]}, "at most 10"),
        ({"questions": [{"type": "rank", "instructions": "a"}]}, "'rank'"),
        ({"input": [{"type": "function_call", "call_id": "c"}]}, "input.0.function_call.name"),
        ({"input": "word " * 2000}, "maximum context length"),
        ({"extra_body": {"joint": True}}, "joint"),
        ({"model": "head"}, "score head"),
    ],
)
def test_what_cannot_be_decided_is_refused(exact, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        decide(exact, **fields)
