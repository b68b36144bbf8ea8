"""Tool calls and reasoning through the openai client. A script stands in for a trained model."""

import contextlib
import enum
import json

import openai
import pydantic
import pytest
from scripted import MESSAGES, ask, calls_of, follow
from support import LLAMA, Server, edited_copy

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{% endfor %}<|im_start|>assistant\n{{ opening }}"
)
CLOSED = "<think></think>"
END_OF_THOUGHT, EOS = 382, 383


class Unit(enum.Enum):
    C = "°C"
    F = "°F"


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=5)
    unit: Unit
    is_wet: bool


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": Weather.model_json_schema()},
    },
    {"type": "function", "function": {"name": "now"}},
]


def call_text(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Two of the markers are special tokens, and the other two take several tokens each."""
    vocabulary = (LLAMA / "tokenizer.json").read_text("utf-8")
    vocabulary = vocabulary.replace("<|start_header_id|>", "<tool_call>")
    vocabulary = vocabulary.replace("<|end_header_id|>", "</think>")
    files = {"tokenizer.json": vocabulary, "chat_template.jinja": TEMPLATE}
    folder = edited_copy(LLAMA, tmp_path_factory.mktemp("model"), files)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    flags += ["--default-chat-template-kwargs", json.dumps({"opening": CLOSED})]
    flags += ["--trust-request-chat-template", "--exclude-tools-when-tool-choice-none"]
    with Server(folder, *flags) as server:
        yield server


@pytest.fixture
def script(served):
    with contextlib.ExitStack() as scripts:
        yield lambda text: scripts.enter_context(follow(served, text))


def test_auto_reads_reasoning_content_and_calls(served, script):
    script(f"<think>Hm.</think>I will look.\n{call_text('weather', city='Łódź')}{call_text('now')}")
    choice = ask(served, "", tools=TOOLS)
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "I will look.")
    parsed = [(name, json.loads(arguments)) for name, arguments in calls_of(choice)]
    assert parsed == [("weather", {"city": "Łódź"}), ("now", {})]
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == 2

    quiet = {"include_reasoning": False}
    single = ask(served, "", tools=TOOLS, parallel_tool_calls=False, extra_body=quiet)
    assert (single.message.reasoning, calls_of(single)) == (None, calls_of(choice)[:1])


def test_a_call_that_is_cut_off_comes_back_as_text(served, script):
    text = call_text("weather", city="a" * 100)
    script(text)
    choice = ask(served, tools=TOOLS, max_tokens=60)
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert text.startswith(choice.message.content)


def test_none_reads_no_calls(served, script):
    script("Call " + call_text("now"))
    choice = ask(served, tools=TOOLS, tool_choice="none")
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert '"now"' in choice.message.content


@pytest.mark.parametrize("seed", range(2))
def test_required_and_named_calls_fit_their_schemas(served, seed):
    required = ask(
        served, tools=TOOLS, tool_choice="required", seed=seed, parallel_tool_calls=False
    )
    ((name, arguments),) = calls_of(required)
    assert (required.finish_reason, required.message.content) == ("tool_calls", "")
    assert (
        Weather.model_validate_json(arguments) if name == "weather" else not json.loads(arguments)
    )

    choice = {"type": "function", "function": {"name": "weather"}}
    named = ask(served, tools=[WEATHER, TOOLS[1]], tool_choice=choice, seed=seed)
    assert named.finish_reason == "stop"
    assert Weather.model_validate_json(named.message.tool_calls[0].function.arguments)


def test_required_allows_several_calls(served, script):
    script('[{"name": "now", "parameters": {}}, {"name": "now", "parameters": {}}]')
    assert calls_of(ask(served, tools=TOOLS, tool_choice="required")) == [["now", "{}"]] * 2


def test_a_strict_tool_is_enforced_even_if_the_model_chooses(served, script):
    script("So." + call_text("weather", city="much too long"))
    extra = {"logit_bias": {EOS: 100}}
    reply = served.client.chat.completions.parse(
        model="base", messages=MESSAGES, tools=[WEATHER], seed=1, extra_body=extra
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.parsed_arguments.city.startswith("much")


def test_parse_gives_a_pydantic_model(served):
    arguments = {"model": "base", "messages": MESSAGES, "response_format": Weather, "seed": 2}
    parsed = served.client.chat.completions.parse(**arguments).choices[0].message.parsed
    with served.client.chat.completions.stream(**arguments) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Weather)


@pytest.mark.parametrize(
    ("opening", "text", "reasoning"),
    [
        ("", "<think>No.</think>Sure", "No."),
        ("<think>", "No.</think>Sure", "No."),
        ("", "no", None),
        (CLOSED, "<think>No.</think>", None),
    ],
)
def test_a_constraint_begins_where_the_reasoning_ends(served, script, opening, text, reasoning):
    script(text)
    message = ask(served, opening, extra_body={"guided_choice": ["yes", "no"]}).message
    assert message.reasoning == reasoning
    assert message.content in ("yes", "no")


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("constraint", [{}, {"guided_choice": ["yes"]}])
def test_the_thinking_budget_ends_the_reasoning(served, budget, constraint):
    extra = {"thinking_token_budget": budget, "return_token_ids": True} | constraint
    bias = {END_OF_THOUGHT: -100, EOS: -100}
    choice = ask(served, "<think>", max_tokens=12, logit_bias=bias, extra_body=extra)
    assert choice.token_ids.index(END_OF_THOUGHT) == budget
    assert choice.message.content == "yes" or not constraint


def test_a_reply_goes_back_as_history(served, script):
    script("<think>Hm.</think>" + call_text("weather", city="a"))
    message = ask(served, "", tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Wet"}

    def prompt(**fields):
        extra = {"return_prompt_text": True} | fields.pop("extra_body", {})
        return served.client.chat.completions.create(
            model="base",
            messages=[*MESSAGES, message, result],
            max_tokens=1,
            extra_body=extra,
            **fields,
        ).prompt_text

    text = prompt(tools=TOOLS)
    assert text.startswith(json.dumps(TOOLS, ensure_ascii=False))
    assert all(part in text for part in ("assistant\nHm.[", '"arguments": {"city": "a"}', "Wet"))
    assert text.endswith(prompt(tools=TOOLS, tool_choice="none"))
    assert prompt(tools=TOOLS, tool_choice="none").startswith("<|im_start|>user")
    own = {"chat_template": "{{ enable_thinking }} {{ reasoning_effort }} {{ documents[0].text }}"}
    own["documents"] = [{"text": "Page"}]
    assert prompt(reasoning_effort="none", extra_body=own) == "False none Page"


@pytest.mark.parametrize("text", [call_text("now"), '{"city": "much too long"'])
def test_a_response_format_binds_the_content_and_leaves_calls_possible(served, script, text):
    script(text)
    wanted = {"name": "weather", "schema": Weather.model_json_schema()}
    choice = ask(
        served, tools=TOOLS, response_format={"type": "json_schema", "json_schema": wanted}
    )
    if "now" in text:
        assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [["now", "{}"]])
    else:
        assert Weather.model_validate_json(choice.message.content).city.startswith("much")


def test_an_empty_list_of_tools_is_no_tools(served):
    assert ask(served, tools=[], max_tokens=3).message == ask(served, max_tokens=3).message
