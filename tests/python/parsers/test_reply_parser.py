"""Replies are written here as the families' chat templates write them."""

import json
import random
import re

import pytest

from graft.parsers import (
    REASONING_FORMATS,
    REQUIRED_FORMAT,
    TOOL_FORMATS,
    CallArguments,
    CallBroken,
    Reply,
    ReplyParser,
    named_format,
)
from graft.parsers.reasoning_formats import GRANITE_3_3

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "area": {"$ref": "#/$defs/Area"},
    "level": {"enum": ["1", "2"]},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Area": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
FORMATS = TOOL_FORMATS | {"required": REQUIRED_FORMAT, "named": named_format("weather"), None: None}

ARGUMENTS = {
    "city": 'Zürich "}]) <b>\\\n\t😀',
    "days": -3,
    "metric": True,
    "note": None,
    "area": {"box": [1.5e-7, [], {}], "name": "it's"},
}
CALLS = [("weather", ARGUMENTS), ("now", {})]
Q = '<|"|>'


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else json.dumps(value)


def as_xml(name, arguments):
    texts = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def as_glm(name, arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    body = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in texts.items())
    return f"<tool_call>{name}{body}</tool_call>"


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def as_objects(key, **more):
    return [json.dumps({"name": name, key: arguments} | more) for name, arguments in CALLS]


PYTHONIC = f"[{', '.join(as_python(*call) for call in CALLS)}]"
LISTED = f"[{', '.join(as_objects('arguments'))}]"
KIMI = "".join(
    f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{json.dumps(arguments)}"
    "<|tool_call_end|>"
    for i, (name, arguments) in enumerate(CALLS)
)
WRITTEN = [
    ("hermes", "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in as_objects("arguments"))),
    ("llama3_json", "; ".join(as_objects("parameters"))),
    ("llama3_json", "<|python_tag|>" + "\n".join(as_objects("parameters", type="function"))),
    ("llama4_json", f"[\n{','.join(as_objects('parameters'))}\n]"),
    ("pythonic", PYTHONIC),
    ("llama4_pythonic", f"<|python_start|>{PYTHONIC}<|python_end|>"),
    ("mistral", f"[TOOL_CALLS] [{', '.join(as_objects('arguments', id='abc123XYZ'))}]"),
    ("mistral", "".join(f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}" for n, a in CALLS)),
    ("mistral", "".join(f"[TOOL_CALLS]{n}[CALL_ID]a1[ARGS]{json.dumps(a)}" for n, a in CALLS)),
    ("qwen3_coder", "\n".join(as_xml(*call) for call in CALLS)),
    ("gemma4", "".join(f"<|tool_call>call:{n}{as_gemma(a)}<tool_call|>" for n, a in CALLS)),
    ("required", f"[{', '.join(as_objects('parameters'))}]"),
    ("granite", f"<|tool_call|>{LISTED}"),
    ("granite", f"<tool_call>{LISTED}"),
    ("nemotron_json", f"<TOOLCALL>{LISTED}</TOOLCALL>"),
    ("phi4_mini_json", f"functools{LISTED}"),
    ("phi4_mini_json", f"<|tool_call|>{LISTED}<|/tool_call|>"),
    ("kimi_k2", f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"),
    ("glm47", "".join(as_glm(*call) for call in CALLS)),
    ("lfm2", f"<|tool_call_start|>{PYTHONIC}<|tool_call_end|>"),
    ("olmo3", "<function_calls>{}\n{}</function_calls>".format(*(as_python(*c) for c in CALLS))),
]
HERMES_NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'


def events_of(pieces, tool=None, reasoning=None, prompt=""):
    parser = ReplyParser(REASONING_FORMATS.get(reasoning), FORMATS[tool], prompt, TOOLS)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
    assert parser.num_calls == len(Reply.of(events).tool_calls)
    return events


def parse(text, *how):
    reply = Reply.of(events_of([text], *how))
    assert Reply.of(events_of(text, *how)) == reply  # a character at a time
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls


@pytest.mark.parametrize(("tool", "text"), WRITTEN)
def test_calls_are_read_as_written(tool, text):
    assert parse(text, tool) == (None, None, CALLS)
    assert parse(f"<think>Hm.</think>\n\n{text}\n", tool, "qwen3") == ("Hm.", None, CALLS)


@pytest.mark.parametrize(("tool", "text"), WRITTEN)
def test_a_long_string_is_streamed_while_it_is_written(tool, text):
    parser = ReplyParser(None, FORMATS[tool], tools=TOOLS)
    events = parser.push(text[: text.index("rich") + 4])
    assert events[0].name == "weather"
    assert events[1].text.startswith('{"city": "Z')


@pytest.mark.parametrize(
    ("tool", "text", "content", "arguments"),
    [
        ("hermes", f"Wait.\n{HERMES_NOW}\n", "Wait.", {}),
        ("hermes", f"Wait. {HERMES_NOW}Done.", "Wait. Done.", {}),
        ("hermes", f"<tool_call>oops {HERMES_NOW}", "<tool_call>oops", {}),
        ("hermes", '<tool_call>{"name": "now"}', None, {}),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "other"}', None, {"a": 1}),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', None, {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\n",}}', None, {"a": "\n"}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            None,
            {"a": "</tool_call>"},
        ),
        ("llama3_json", 'So: {"name": "now", "parameters": {}} OK?', "So:  OK?", {}),
        ("pythonic", r"[now(a='''\x41\d''', b=(.5,))]", None, {"a": "A\\d", "b": [0.5]}),
        ("pythonic", "[now(a={1: true}, b='')]", None, {"a": {"1": True}, "b": ""}),
        ("gemma4", f"<|tool_call>call:f{{{Q}a:{Q}:None,b c:1}}", None, {"a:": None, "b c": 1}),
        ("gemma4", "<|tool_call>call:f{a:['x'],b=[\"y:\"]}", None, {"a": ["x"], "b": ["y:"]}),
        (
            "gemma4",
            f"<|tool_call>call:f{{a = 1,b={Q}{Q},c=d:2}}",
            None,
            {"a": 1, "b": "", "c=d": 2},
        ),
        ("gemma4", f"<|tool_call>call:f{{a:{Q}[{Q}x{Q}, {Q}y{Q}]{Q}}}", None, {"a": '["x", "y"]'}),
        ("qwen3_xml", "<function=now>\n<parameter=a>\n1\n</function>", None, {"a": "1"}),
        (
            "qwen3_xml",
            "<function=weather>\n<parameter=city>\na\n<parameter=days>\n1\n</function></tool_call>",
            None,
            {"city": "a", "days": 1},
        ),
        ("named", ' {"days": 2}', None, {"days": 2}),
    ],
)
def test_calls_as_models_also_write_them(tool, text, content, arguments):
    _, found, [(_, found_arguments)] = parse(text, tool)
    assert (found, found_arguments) == (content, arguments)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("city", "123"),
        ("city", "\n a\n"),
        ("city", ""),
        ("note", "12"),
        ("level", "1"),
        ("days", "soon"),
        ("days", "1 or 2"),
        ("metric", False),
        ("loop", "1"),
    ],
)
def test_the_schema_types_values_that_are_written_as_text(key, value):
    assert parse(as_xml("weather", {key: value}), "qwen3_coder")[2] == [("weather", {key: value})]


@pytest.mark.parametrize(
    ("tool", "text"),
    [
        ("hermes", " a < b <tool_cal \n"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": yes}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {} </tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": ' + "[" * 5000),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"name": "now"}'),
        ("llama3_json", "[] and int main() { return {}; }"),
        ("llama3_json", '<|python_tag|>brave_search.call(query="x")'),
        ("pythonic", "[1, 2, 3]"),
        ("pythonic", "[]"),
        ("pythonic", "[print(end='')]"),
        ("pythonic", "[now(1)]"),
        ("pythonic", "[now(a=open('x'))]"),
        ("pythonic", "You could write [now()]."),
        ("mistral", "[TOOL_CALLS]I would rather not."),
        ("qwen3_coder", "<tool_call>\n<function=now>\nwhat\n</function>\n</tool_call>"),
        ("gemma4", "<|tool_call>call:now<tool_call|>"),
        ("named", '{"days": '),
        (None, HERMES_NOW),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_no_call_stays_content(tool, text):
    assert parse(text, tool) == (None, text, [])


@pytest.mark.parametrize(("tool", "text"), WRITTEN)
def test_a_reply_cut_off_anywhere_loses_nothing_and_invents_nothing(tool, text):
    for length in range(len(text)):
        events = events_of([text[:length]], tool)
        reply = Reply.of(events)
        calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        assert calls == CALLS[: len(calls)]
        assert calls or reply.content == text[:length]
        for broken in (event.index for event in events if isinstance(event, CallBroken)):
            sent = [e.text for e in events if isinstance(e, CallArguments) and e.index == broken]
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(sent))


QWEN_TURN = "<|im_start|>user\nWhat is <think>?<|im_end|>\n<|im_start|>assistant\n"
GEMMA_TOOL_TURN = "<|turn>model\n<|channel>thought\na<channel|><|tool_response>b<tool_response|>"


@pytest.mark.parametrize(
    ("reasoning", "prompt", "phase", "text", "expected"),
    [
        ("qwen3", QWEN_TURN, "undecided", "<think>\na\n</think>\n\nb", ("\na\n", "\n\nb")),
        ("qwen3", QWEN_TURN, "undecided", " b <think>", (None, " b <think>")),
        ("qwen3", QWEN_TURN, "undecided", "<think>a</thi", ("a</thi", None)),
        ("qwen3", QWEN_TURN, "undecided", "", (None, "")),
        ("qwen3", QWEN_TURN + "<think>\n", "open", "a</think>b</think>", ("a", "b</think>")),
        ("qwen3", QWEN_TURN + "<think>\nFirst,", "open", " a</think>b", (" a", "b")),
        ("qwen3", QWEN_TURN + "<think>\n\n</think>\n\n", "closed", "b", (None, "b")),
        ("qwen3", "Q: <think>? A:", "undecided", "b", (None, "b")),
        ("qwen3", "A: <think>\n", "open", "<think>a</think>b", ("a", "b")),
        ("deepseek_r1", QWEN_TURN, "open", "a</think>b", ("a", "b")),
        ("deepseek_r1", QWEN_TURN + "<think></think>So", "closed", " b", (None, " b")),
        ("gemma4", GEMMA_TOOL_TURN, "undecided", "<|channel>thought\na<channel|>b", ("a", "b")),
        ("gemma4", GEMMA_TOOL_TURN + "<|channel>thought\n", "open", "a<channel|>b", ("a", "b")),
        ("gemma4", "<|channel>thought\n<channel|>", "closed", "b<channel|>", (None, "b")),
        ("mistral", "[THINK][/THINK][/INST]", "undecided", "b[THINK]a[/THINK]c", ("a", "bc")),
    ],
)
def test_reasoning_follows_on_from_the_prompt(reasoning, prompt, phase, text, expected):
    assert REASONING_FORMATS[reasoning].phase_after(prompt) == phase
    assert parse(text, None, reasoning, prompt)[:2] == expected


def test_only_a_whole_call_ends_the_reasoning():
    thought = "I need <tool_call> tags."
    assert parse(f"<think>{thought}</think>b", "hermes", "qwen3") == (thought, "b", [])
    expected = (thought, None, [("now", {})])
    assert parse(f"<think>{thought}{HERMES_NOW}\n</think>", "hermes", "qwen3") == expected
    assert parse(f"<think>{HERMES_NOW}</think>b", "hermes", "deepseek_r1") == (HERMES_NOW, "b", [])


@pytest.mark.parametrize(
    ("thought", "answer", "num_calls"),
    [
        (f"I could send {HERMES_NOW} but no.", "Done.", 0),
        (f"I could send {HERMES_NOW} but no.", "", 0),
        (f"I could send {HERMES_NOW}", "Done.", 0),
        (f"First {HERMES_NOW}, or rather {HERMES_NOW}", "", 0),
        (f"I will send {HERMES_NOW}", HERMES_NOW, 1),
    ],
)
def test_a_call_in_reasoning_that_is_then_closed_is_a_draft(thought, answer, num_calls):
    reasoning, _, calls = parse(f"<think>{thought}</think>{answer}", "hermes", "qwen3")
    assert (reasoning, len(calls)) == (thought, num_calls)


def test_calls_in_reasoning_that_is_never_closed_are_made():
    expected = ("So: ", None, [("now", {})] * 2)
    assert parse(f"<think>So: {HERMES_NOW}\n{HERMES_NOW}", "hermes", "qwen3") == expected


WRITERS = {
    "hermes": lambda a: f"<tool_call>{json.dumps({'name': 'weather', 'arguments': a})}</tool_call>",
    "llama3_json": lambda a: json.dumps({"name": "weather", "parameters": a}, ensure_ascii=False),
    "pythonic": lambda a: f"[{as_python('weather', a)}]",
    "mistral": lambda a: f"[TOOL_CALLS]weather[ARGS]{json.dumps(a)}",
    "qwen3_coder": lambda a: as_xml("weather", a),
    "gemma4": lambda a: f"<|tool_call>call:weather{as_gemma(a)}<tool_call|>",
}
# Where values are not escaped, a text that holds the very end of a value cannot be written.
UNWRITABLE = {
    "qwen3_coder": r"</parameter>\s*(<parameter=|</function>)|</function>\s*(</?tool_call>|<func)",
    "gemma4": re.escape(Q),
}
FRAGMENTS = [
    *"{}[]()\"'\\,:=; \n\t\x00a1é😀",
    *{marker: None for one in TOOL_FORMATS.values() for marker in one.markers},
    *(
        "<think>",
        "</think>",
        "</parameter>",
        "\n</parameter>\n",
        "\n<parameter=x>",
        "\n</function>",
    ),
]


def random_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))


def random_value(rng, depth=0):
    scalars = [None, False, -(10**30), rng.uniform(-1, 1) * 1e-9, random_text(rng)]
    if depth == 3 or rng.random() < 0.5:
        return rng.choice(scalars)
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if rng.random() < 0.5 else dict(zip(("a b", "x=1", "é"), items, strict=False))


@pytest.mark.parametrize("tool", WRITERS)
def test_any_arguments_in_any_chunks_come_back_exactly(tool):
    rng = random.Random(tool)
    for _ in range(300):
        arguments = {"city": random_text(rng), "area": {"a": random_value(rng)}, "days": 1}
        texts = arguments["city"] + json.dumps(arguments["area"]).replace('\\"', '"')
        if re.search(UNWRITABLE.get(tool, "(?!)"), texts):
            continue
        text = "<think>Hm.</think>" + WRITERS[tool](arguments)
        cuts = sorted(rng.choices(range(len(text)), k=rng.randrange(40)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        reply = Reply.of(events_of(pieces, tool, "qwen3"))
        assert reply.content is None, text
        assert [json.loads(call.arguments) for call in reply.tool_calls] == [arguments], text


@pytest.mark.parametrize(("tool", "text"), WRITTEN)
def test_damaged_replies_give_one_result_however_they_are_cut(tool, text):
    rng = random.Random(text)
    for _ in range(30):
        name, reasoning = rng.choice(list(REASONING_FORMATS.items()))
        damaged = rng.choice(["", f"{reasoning.start}a{reasoning.end}"]) + text
        insertions = ["", *"{}[]\"'\\, \n", *FORMATS[tool].markers, *reasoning.markers]
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(damaged))
            damaged = damaged[:at] + rng.choice(insertions) + damaged[at + rng.randrange(3) :]
        cuts = sorted(rng.choices(range(len(damaged)), k=rng.randrange(80)))
        pieces = [damaged[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        reply = Reply.of(events_of(pieces, tool, name))
        assert reply == Reply.of(events_of([damaged], tool, name))
        assert all(isinstance(json.loads(call.arguments), dict) for call in reply.tool_calls)
        alone = Reply.of(events_of(pieces, tool))
        assert alone.tool_calls or alone.content == damaged


def test_call_ids_suit_the_template():
    assert TOOL_FORMATS["hermes"].new_call_id("f", 0).startswith("chatcmpl-tool-")
    mistral_id = TOOL_FORMATS["mistral"].new_call_id("f", 0)
    assert mistral_id.isalnum()
    assert len(mistral_id) == 9


def test_granites_ways_to_reason():
    text = "Here is my thought process: Hm. Here is my response: No."
    assert parse(text, None, "granite") == (" Hm. ", " No.", [])
    parser = ReplyParser(GRANITE_3_3, None)
    events = parser.push("<think>Hm.</think><response>No.</response>") + parser.finish()
    assert Reply.of(events) == Reply("Hm.", "No.", [])
