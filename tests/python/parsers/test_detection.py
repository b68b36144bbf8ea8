"""The parsers that a published chat template suggests must read what that template writes."""

import json

import pytest
from support import TOKENIZERS, published_template, read_json

from graft.parsers import TOOL_FORMATS, Reply, ReplyParser
from graft.parsers.detection import detect_formats
from graft.parsers.message_parser import MessageParser
from graft.parsers.reasoning_formats import MessageFormat
from graft.structured.calls import strict_calls
from graft.structured.compiler import compile_constraint
from graft.text.chat_template import ChatTemplate

TOOLS = read_json(TOKENIZERS / "expected-replies.json")["tools"]
ASK = {"role": "user", "content": "Rain?"}
ARGUMENTS = [{"city": "서울 <b>", "days": [1, 2]}, {"city": "7"}]
# The template, its tool parser, whether it shows reasoning, and where its model stops after calls.
FAMILIES = [
    ("deepseekv3_v4", "deepseek_v3", False, "<\uff5cend"),
    ("deepseekv3_v3", "deepseek_v3", False, "<\uff5cend"),
    ("deepseekv3_v5", "deepseek_v31", False, "<\uff5cend"),
    ("gemma4_v10", "gemma4", True, "<|tool_response>"),
    ("glm4moe", "glm45", True, "<|observation|>"),
    ("glm4_7", "glm47", True, "<|observation|>"),
    ("gptoss", "openai", True, "<|call|>"),
    ("lfm2_v2", "lfm2", False, "<|im_end|>"),
    ("lfm2_2_5_v5", "lfm2", True, "<|im_end|>"),
    ("llama3_1", "llama3_json", False, "<|eot_id|>"),
    ("mistral_medium_3_5", "mistral", True, "</s>"),
    ("mistral_nemo", "mistral", False, "</s>"),
    ("muse_glimmer_v2", "muse_glimmer", True, "<|eot|>"),
    ("nemotron_3_nano", "qwen3_coder", True, "<|im_end|>"),
    ("olmo3_instruct", "olmo3", False, "</s>"),
    ("qwen3_coder_next", "qwen3_coder", False, "<|im_end|>"),
    ("qwen3_thinking_2507", "hermes", True, "<|im_end|>"),
    ("qwen3_vl", "hermes", False, "<|im_end|>"),
]
ONE_CALL_AT_A_TIME = ("openai", "llama3_json")


def written_calls(name, parser, stop):
    """The prompt, the reply that the template makes of some calls, and their arguments."""
    source = published_template(name)
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    arguments = ARGUMENTS[:1] if parser in ONE_CALL_AT_A_TIME else ARGUMENTS
    calls = [
        {"id": "call00001", "function": {"name": "find", "arguments": json.dumps(one)}}
        for one in arguments
    ]
    turn = {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls}
    options = {"tools": TOOLS, "variables": {"enable_thinking": True}}
    prompt = template.render([ASK], **options)
    whole = template.render([ASK, turn], add_generation_prompt=False, **options)
    prompt, whole = (text[text.index("Rain?") :] for text in (prompt, whole))
    assert whole.startswith(prompt)
    return prompt, whole.removeprefix(prompt).partition(stop)[0], arguments


@pytest.mark.parametrize(("name", "parser", "shows_reasoning", "stop"), FAMILIES)
def test_a_templates_own_calls_are_read_back(name, parser, shows_reasoning, stop):
    formats = detect_formats(published_template(name), None, ())
    assert formats.tool_parser == parser
    prompt, text, arguments = written_calls(name, parser, stop)
    kind = MessageParser if isinstance(formats.reasoning, MessageFormat) else ReplyParser
    for pieces in ([text], text):
        reader = kind(formats.reasoning, TOOL_FORMATS[parser], prompt, TOOLS)
        reply = Reply.of([e for piece in pieces for e in reader.push(piece)] + reader.finish())
        calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        assert calls == [("find", one) for one in arguments]
        assert reply.content is None
        assert (reply.reasoning or "").strip() == ("Hm." if shows_reasoning else "")


@pytest.mark.parametrize(
    ("name", "parser", "_", "stop"),
    [row for row in FAMILIES if row[1].startswith(("deepseek", "glm", "muse"))],
)
def test_the_strict_grammar_allows_a_templates_own_calls(llm, name, parser, _, stop):
    tokenizer, function = llm.get_tokenizer(), TOOLS[0]["function"] | {"strict": True}
    constraint = strict_calls(parser, {"find": function}, ()).constraint
    first = compile_constraint(constraint, tokenizer, 384, [383]).result()
    text = written_calls(name, parser, stop)[1].split("Hm.<|eom|><|start|>assistant")[-1]
    for given, is_allowed in [(text, True), (text.replace("[1, 2]", "[true]"), False)]:
        matcher = first.deep_copy()
        is_consumed = matcher.consume_tokens(tokenizer.encode(given, False))
        assert (is_consumed and matcher.is_accepting()) == is_allowed


@pytest.mark.parametrize(
    ("name", "parser", "reasoning_start"),
    [
        ("deepseekv3", "deepseek_v3", "<think>"),
        ("lfm2", "lfm2", None),
        ("lfm2_v3", "lfm2", "<think>"),
        ("olmo3_think", "olmo3", "<think>"),
        ("phi4_mini", "phi4_mini_json", None),
        ("smollm3", "hermes", "<think>"),
        *((name, None, None) for name in ("gemma", "gemma3", "llama3", "phi3", "phi4", "smollm2")),
    ],
)
def test_templates_that_write_no_calls(name, parser, reasoning_start):
    formats = detect_formats(published_template(name), None, ())
    assert formats.tool_parser == parser
    assert (formats.reasoning and formats.reasoning.start) == reasoning_start


def test_granites_two_generations_are_told_apart():
    both = "<|start_of_role|>{{ available_tools }}"
    assert detect_formats(f"{both}<|tool_call|>", None, ()).tool_parser == "granite"
    assert detect_formats(f"{both}<tool_call></tool_call>", None, ()).tool_parser == "granite4"
