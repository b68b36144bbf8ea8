"""Parsers that are picked from the checkpoint. A script stands in for a trained model."""

import json

import openai
import pytest
from scripted import MESSAGES, ask, calls_of, follow
from support import LLAMA, TOKENIZERS, Server, edited_copy, published_template, read_json

from graft import LLM, OptionError, SamplingParams, StructuredOutputsParams
from graft.parsers import Reply, ToolCall

SCHEMA = {"type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"]}
FUNCTION = {"name": "sky", "description": "Looks up.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
STRICT = [{"type": "function", "function": FUNCTION | {"strict": True}}]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
DRY = '{"dry": true}'
NEXT = "<|start|>assistant"
# A template, the special tokens 380 to 383, and a message of reasoning, an answer and a call.
MESSAGE_FAMILIES = {
    "gptoss": (
        ["<|call|>", "<|channel|>", "<|message|>", "<|return|>"],
        f"<|channel|>analysis<|message|>Hm.<|end|>{NEXT}",
        "<|channel|>final<|message|>",
        "<|channel|>commentary to=functions.sky <|constrain|>json<|message|>" + DRY,
    ),
    "muse_glimmer": (
        ["<|end_of_text|>", "<|eom|>", "<|message|>", "<|eot|>"],
        f" to=self<|message|>Hm.<|eom|>{NEXT}",
        " to=user<|message|>",
        ' to=sky<|message|><atem:function_calls>\n<atem:invoke name="sky">\n<atem:parameter name='
        '"dry">true</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
    ),
}
LLAMA_TOKENS = ["<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
RESPONSE_TEMPLATE = {
    "start_anchor": "Bot:",
    "fields": {
        "thinking": {"open": "<|hm|>", "close": "(done)"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+)",
            "close_pattern": r";<\|stop\|>",
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|stop|>"},
    },
}


def checkpoint(folder, template, tokens=LLAMA_TOKENS, **settings):
    vocabulary = (LLAMA / "tokenizer.json").read_text("utf-8")
    for old, new in zip(LLAMA_TOKENS, tokens, strict=True):
        vocabulary = vocabulary.replace(old, new)
    files = {
        "tokenizer.json": vocabulary,
        "tokenizer_config.json": {"eos_token": tokens[-1], **settings},
        "chat_template.jinja": template,
        "config.json": read_json(LLAMA / "config.json") | {"max_position_embeddings": 4096},
    }
    return edited_copy(LLAMA, folder, files)


@pytest.fixture(scope="module", params=MESSAGE_FAMILIES)
def family(request, tmp_path_factory):
    tokens, *texts = MESSAGE_FAMILIES[request.param]
    folder = checkpoint(tmp_path_factory.mktemp("model"), published_template(request.param), tokens)
    with Server(folder) as server:
        yield server, *texts


def test_messages_become_reasoning_content_and_calls(family):
    server, thought, answer, call = family
    with follow(server, f"{thought}{answer}Dry."):
        message = ask(server).message
    assert (message.reasoning, message.content) == ("Hm.", "Dry.")
    for fields in (
        {"tools": TOOLS},
        {"tools": STRICT},
        {"tools": TOOLS, "response_format": AS_JSON},
    ):
        with follow(server, thought + call):
            choice = ask(server, **fields)
        assert (choice.message.reasoning, choice.message.content) == ("Hm.", None)
        assert (calls_of(choice), choice.finish_reason) == ([["sky", DRY]], "tool_calls")
    with follow(server, f"{answer}Dry."):
        assert ask(server, tools=STRICT).message.content == "Dry."


@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}])
def test_a_schema_constrains_only_the_answer(family, tools):
    server, thought, answer, _ = family
    for reasoning, lead in [("Hm.", thought), (None, "")]:
        with follow(server, f"{lead}{answer}No JSON"):
            message = ask(server, response_format=AS_JSON, **tools).message
        assert message.reasoning == reasoning
        assert isinstance(json.loads(message.content)["dry"], bool)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sky"}}])
def test_a_required_call_follows_the_reasoning(family, choice):
    server, thought, answer, _ = family
    with follow(server, f"{thought}{answer}No call"):
        reply = ask(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    ((name, arguments),) = calls_of(reply)
    assert (reply.message.reasoning, name) == ("Hm.", "sky")
    assert isinstance(json.loads(arguments)["dry"], bool)


def test_a_budget_ends_the_reasoning(family):
    server, thought, *_ = family
    extra = {"thinking_token_budget": 1}
    with follow(server, thought):
        assert ask(server, max_tokens=40, extra_body=extra).message.reasoning.startswith("H")
        message = ask(server, response_format=AS_JSON, extra_body=extra).message
    assert message.reasoning == "H"
    assert "dry" in json.loads(message.content)


def test_the_effort_reaches_the_prompt_and_a_reply_can_be_sent_back(family):
    server, thought, *_ = family
    call = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": DRY}}
    said = {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]}
    fields = {"messages": [*MESSAGES, said, {"role": "tool", "content": "ok"}], "max_tokens": 1}
    reply = server.post(
        "chat/completions", **fields, reasoning_effort="low", return_prompt_text=True
    )
    assert ": low" in reply["prompt_text"]
    assert thought.partition("Hm.")[0] + "Hm." in reply["prompt_text"]
    if "analysis" in thought:
        with pytest.raises(openai.BadRequestError, match="low, medium or high"):
            ask(server, reasoning_effort="none")


def test_a_response_template_reads_replies(tmp_path):
    template = "{{ tools }}{{ messages[0].content }} Bot:"
    tokens = ["<|end|>", "<|hm|>", "<|do|>", "<|stop|>"]
    with Server(
        checkpoint(tmp_path, template, tokens, response_template=RESPONSE_TEMPLATE)
    ) as server:
        with follow(server, "<|hm|> Hm. (done) Wait. <|do|>sky\ndry: true;"):
            choice = ask(server, tools=TOOLS)
            named = ask(server, tools=TOOLS, tool_choice=TOOLS[0])
        assert (choice.message.reasoning, choice.message.content) == ("Hm.", "Wait.")
        assert calls_of(choice) == [["sky", DRY]]
        assert (named.message.reasoning, calls_of(named)[0][0]) == (" Hm. ", "sky")
        with pytest.raises(openai.BadRequestError, match="strict cannot be enforced"):
            ask(server, tools=STRICT)


@pytest.mark.parametrize(("flags", "reasoning"), [([], None), (["--reasoning-parser=auto"], "Hm.")])
def test_a_constraint_waits_only_for_reasoning_that_was_asked_for(flags, reasoning, tmp_path):
    with Server(checkpoint(tmp_path, published_template("qwen3")), *flags) as server:
        with follow(server, f"<think>Hm.</think>{DRY}"):
            reply = server.post("chat/completions", messages=MESSAGES, response_format=AS_JSON)
        message = reply["choices"][0]["message"]
        assert message.get("reasoning") == reasoning
        assert isinstance(json.loads(message["content"])["dry"], bool)


def test_none_turns_the_parsers_off(tmp_path):
    folder = checkpoint(tmp_path, published_template("qwen3"))
    with Server(folder, "--reasoning-parser=none", "--tool-call-parser=none") as server:
        constraint = {"structured_outputs": {"choice": ["<think>a</think>b"]}}
        reply = server.post("chat/completions", messages=MESSAGES, **constraint)
        assert reply["choices"][0]["message"]["content"] == "<think>a</think>b"
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
            ask(server, tools=TOOLS)


def test_kimis_calls_are_numbered_through_the_conversation(tmp_path):
    template = "{# <|tool_calls_section_begin|> #}{{ tools }}{{ messages }}"
    call = {"id": "functions.sky:0", "function": {"name": "sky", "arguments": DRY}}
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}]
    with Server(checkpoint(tmp_path, template)) as server:
        reply = server.post(
            "chat/completions", messages=messages, tools=TOOLS, tool_choice=TOOLS[0]
        )
    assert reply["choices"][0]["message"]["tool_calls"][0]["id"] == "functions.sky:1"


def test_the_library_parses_only_when_asked(tmp_path):
    llm = LLM(checkpoint(tmp_path, published_template("qwen3_thinking_2507")))

    def sample(params, **options):
        return llm.chat(MESSAGES, params, use_tqdm=False, **options)[0].outputs[0]

    # The template opens the reasoning, and yet text that is not parsed fits its grammar as a whole.
    no = StructuredOutputsParams(choice=["no"])
    plain = sample(SamplingParams(structured_outputs=no))
    assert (plain.text, plain.reply) == ("no", None)
    brief = {"thinking_token_budget": 0, "max_tokens": 99, "seed": 1}
    parsed = sample(SamplingParams(structured_outputs=no, **brief), parse_reply=True)
    assert (parsed.text, parsed.reply) == ("</think>no", Reply(None, "no", []))
    now = [{"type": "function", "function": {"name": "now"}}]
    (call,) = sample(SamplingParams(**brief), tools=now, tool_choice=now[0]).reply.tool_calls
    assert call == ToolCall("now", "{}")
    with pytest.raises(OptionError, match="has no response_template"):
        sample(None, tool_call_parser="hf")


def test_hf_is_refused_without_a_template_or_beside_another_parser(tmp_path):
    with pytest.raises(OptionError, match="has no response_template"):
        LLM(LLAMA, reasoning_parser="hf")
    template = read_json(TOKENIZERS / "expected-replies.json")["qwen3"]["template"]
    llm = LLM(checkpoint(tmp_path, "{{ 1 }}", response_template=template), reasoning_parser="hf")
    with pytest.raises(OptionError, match="cannot be combined"):
        llm.chat(MESSAGES, tool_call_parser="hermes")
