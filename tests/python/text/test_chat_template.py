import copy
import datetime
import json

import pytest
from support import TOKENIZERS, read_json, tokenizer_folder, write_files

from graft import InvalidRequestError, OptionError
from graft.text import omissions
from graft.text.chat_template import ChatTemplate, load_chat_template
from graft.text.tokenizer import Tokenizer

CASES = read_json(TOKENIZERS / "expected-prompts.json")
HELLO = [{"role": "user", "content": "hello"}]
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]


def render_case(case, folder):
    tokenizer = Tokenizer(folder)
    arguments = dict(case["arguments"])
    messages = arguments.pop("conversation")
    variables = {key: arguments.pop(key) for key in ["enable_thinking"] if key in arguments}
    template = load_chat_template(folder, tokenizer.special_tokens_map)
    prompt = template.render(messages, variables=variables, **arguments)
    return prompt, tokenizer.encode(prompt, add_special_tokens=False)


def render(source, messages=HELLO, **arguments):
    return ChatTemplate({"default": source}, {}).render(messages, **arguments)


@pytest.mark.parametrize("name", CASES)
def test_equals_transformers(name, tmp_path):
    case = copy.deepcopy(CASES[name])
    assert render_case(case, tokenizer_folder(case, tmp_path)) == (case["prompt"], case["ids"])
    assert case == CASES[name], "the caller's messages must not change"


def test_tool_arguments_may_be_json_text(tmp_path):
    case = copy.deepcopy(CASES["tools"])
    function = case["arguments"]["conversation"][3]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    assert render_case(case, tokenizer_folder(case, tmp_path))[0] == case["prompt"]


def test_a_template_saved_on_windows(tmp_path):
    case = CASES["tools"]
    source = "\ufeff" + case["write"]["chat_template.jinja"].replace("\n", "\r\n")
    write_files(tokenizer_folder(case, tmp_path), {"chat_template.jinja": source.encode()})
    assert render_case(case, tmp_path)[0] == case["prompt"]


def test_chat_template_json_is_the_last_resort(tmp_path):
    write_files(tmp_path, {"chat_template.json": {"chat_template": "{{ 'processor' }}"}})
    assert load_chat_template(tmp_path, {}).render(HELLO) == "processor"


@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "'' + m.content"])
def test_parts_are_joined_for_a_template_that_reads_strings(content):
    source = "{% for m in messages %}{{ " + content + " }}{% endfor %}"
    assert render(source, [{"role": "user", "content": PARTS}]) == "one\ntwo"


def test_a_string_becomes_a_part_for_a_template_that_reads_parts():
    assert render("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}") == "<hello>"


def test_parts_become_one_for_a_template_that_reads_only_the_first():
    source = "{% for m in messages %}{{ m.content[0].text + '.' }}{% endfor %}"
    assert render(source) == "hello."
    assert render(source, [{"role": "user", "content": PARTS}]) == "one\ntwo."


def test_strftime_now():
    before = datetime.date.today()
    day = datetime.date.fromisoformat(render("{{ strftime_now('%Y-%m-%d') }}"))
    assert before <= day <= datetime.date.today()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("", "made no text"),
    ],
)
def test_a_failing_template_fails_the_request(source, words):
    with pytest.raises(InvalidRequestError, match=words):
        render(source)


def test_no_template_names_the_flag(tmp_path):
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        load_chat_template(tmp_path, {}).render(HELLO)


def test_an_override_is_a_file_a_name_or_a_template(tmp_path):
    write_files(tmp_path, {"additional_chat_templates/rag.jinja": "{{ 1 }}", "own": "{{ 2 }}"})
    overrides = ["rag", str(tmp_path / "own"), "{{ 3 }}"]
    assert [load_chat_template(tmp_path, {}, o).render(HELLO) for o in overrides] == ["1", "2", "3"]
    with pytest.raises(OptionError, match="Check the path"):
        load_chat_template(tmp_path, {}, "missing.jinja")
    with pytest.raises(OptionError, match="not valid Jinja at line 2"):
        load_chat_template(tmp_path, {}, "a\n{% if %}")


EVERY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
USERS_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content | trim }}{% endfor %}"
FIND = {"type": "function", "function": {"name": "hello", "arguments": '{"city": "Par'}}


def turn(role, content="hello", **fields):
    return {"role": role, "content": content} | fields


@pytest.fixture
def warnings(caplog):
    omissions.warn_once.cache_clear()
    return caplog


def test_a_developer_speaks_as_the_system_unless_the_template_knows_the_role():
    rules = turn("developer", PARTS)
    assert render(EVERY_ROLE, [rules, *HELLO]) == "[system]one\ntwo[user]hello"
    late = [turn("system", "zero"), *HELLO, rules]
    assert render(EVERY_ROLE, late) == "[system]zero\n\none\ntwo[user]hello"
    knows = EVERY_ROLE + "{{ '!' if messages[0].role == 'developer' }}"
    assert render(knows, [rules]) == "[developer]one\ntwo!"


def test_thinking_parts_are_an_assistants_reasoning():
    content = [{"type": "thinking", "thinking": "Hm"}, *PARTS[:1]]
    source = "{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
    assert render(source, [turn("user", content), turn("assistant", content)]) == "[]Hm\none[Hm]one"


def test_a_call_that_was_cut_off_may_come_back_as_history(warnings):
    source = EVERY_ROLE + "{{ messages[0].tool_calls[0].function | tojson }}"
    assert render(source, [turn("assistant", tool_calls=[FIND])]).endswith('"arguments": {}}')
    assert "not valid JSON" in warnings.text


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ({"tools": [FIND]}, "leaves tools"),
        ({"documents": [{"text": "hello"}]}, "leaves documents"),
        ({"messages": [turn("system"), *HELLO]}, "'system'"),
        ({"messages": [*HELLO, turn("tool", PARTS)]}, "'tool'"),
        ({"messages": [*HELLO, turn("critic\n")]}, r"'critic\n'"),
        ({"messages": [*HELLO, turn("user", tool_calls=[{"function": {}}])]}, "tool_calls"),
        ({"messages": [turn("user", name="hello")]}, "names"),
    ],
)
def test_what_a_template_leaves_out_is_logged_once(arguments, part, warnings):
    for _ in range(2):
        render(USERS_ONLY, **arguments)
    (message,) = warnings.messages
    assert part in message


def test_a_template_that_prints_everything_draws_no_warning(warnings, tmp_path):
    case = copy.deepcopy(CASES["tools"])
    del case["arguments"]["conversation"][1]  # a note, which the template skips
    render_case(case, tokenizer_folder(case, tmp_path))
    assert not warnings.messages
