"""Prompts under the chat templates of published models, which the TRL package has copies of."""

import copy
import hashlib
import importlib.metadata
import json
from datetime import datetime
from pathlib import Path

import pytest
from support import TOKENIZERS, read_json

from graft import InvalidRequestError
from graft.text.chat_template import ChatTemplate

EXPECTED = read_json(TOKENIZERS / "expected-published.json")


@pytest.fixture(scope="module")
def folder():
    trl = importlib.metadata.distribution("trl")  # `./run test` installs it
    assert trl.version == EXPECTED["trl"]
    return Path(trl.locate_file("trl/chat_templates"))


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
    variables = {key: arguments.pop(key) for key in ["enable_thinking"] if key in arguments}
    variables["strftime_now"] = datetime.fromisoformat(EXPECTED["date"]).strftime
    try:
        prompt = template.render(messages, variables=variables, **arguments)
    except InvalidRequestError:
        return None
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


@pytest.mark.parametrize("name", EXPECTED["digests"])
def test_equals_transformers(name, folder):
    source = (folder / f"{name}.jinja").read_text(encoding="utf-8")
    template = ChatTemplate({"default": source}, EXPECTED["special_tokens"])
    got = {key: digest(template, case) for key, case in EXPECTED["cases"].items()}
    assert got == dict(zip(EXPECTED["cases"], EXPECTED["digests"][name], strict=True))
