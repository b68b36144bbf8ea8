"""Prompts under the chat templates of published models, which the TRL package has copies of."""

import copy
import hashlib
import importlib.metadata
import json
from datetime import datetime

import pytest
from support import TOKENIZERS, published_template, read_json

from graft import InvalidRequestError
from graft.text.chat_template import ChatTemplate

EXPECTED = read_json(TOKENIZERS / "expected-published.json")


def test_the_templates_are_those_of_the_fixture():
    assert importlib.metadata.version("trl") == EXPECTED["trl"]


def as_clients_send(messages):
    """With a call's arguments as text, and null as the content of a turn that only calls."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = message["content"] or None
    return messages


def digest(template, case):
    arguments = dict(case)
    messages = as_clients_send(arguments.pop("conversation"))
    names = ("enable_thinking", "thinking", "reasoning_effort")
    variables = {name: arguments.pop(name) for name in names if name in arguments}
    variables["strftime_now"] = datetime.fromisoformat(EXPECTED["date"]).strftime
    try:
        prompt = template.render(messages, variables=variables, **arguments)
    except InvalidRequestError:
        return None
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


@pytest.mark.parametrize("name", EXPECTED["digests"])
def test_equals_transformers(name):
    source = published_template(name)
    template = ChatTemplate({"default": source}, EXPECTED["special_tokens"])
    got = {key: digest(template, case) for key, case in EXPECTED["cases"].items()}
    assert got == dict(zip(EXPECTED["cases"], EXPECTED["digests"][name], strict=True))


def test_reasoning_is_a_part_for_a_template_that_reads_only_that():
    """As Ministral 3's does."""
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == "
        "'thinking' else part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "No.", "reasoning": "Hm."},
    ]
    assert ChatTemplate({"default": source}, {}).render(messages) == "Rain?[THINK]Hm.[/THINK]No."
