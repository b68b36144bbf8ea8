"""A chat turn, driven with no HTTP API around it."""

import dataclasses
import json

import pytest
from support import LLAMA

from graft import EngineArgs, InvalidRequestError, SamplingParams, StructuredOutputsParams
from graft.chat.conversation import Conversation
from graft.chat.tool_use import ToolChoice
from graft.chat.turn import ChatGeneration, ChatTurn
from graft.parsers import Reply
from graft.runtime.dispatcher import Dispatcher
from graft.runtime.loading import load_model
from graft.runtime.prompts import PromptOptions

MESSAGES = [{"role": "user", "content": "Is it raining?"}]
SCHEMA = {"type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"]}
TOOLS = [{"function": {"name": name, "parameters": SCHEMA}} for name in ("ask", "look")]
PARAMS = SamplingParams(temperature=0, max_tokens=200)
TURN = ChatTurn(Conversation(MESSAGES), PARAMS, PromptOptions(add_special_tokens=False))


@pytest.fixture(scope="module")
def model():
    return load_model(EngineArgs(LLAMA))


def answer(model, **changes):
    chat = ChatGeneration(model, dataclasses.replace(TURN, **changes))
    dispatcher = Dispatcher(model.engine)
    dispatcher.submit([chat.generation], lambda _: None)
    while not chat.generation.finished:
        dispatcher.poll(1)
    (choice,) = chat.generation.choices
    return Reply.of(chat.reader(choice).read(choice.take_delta().text, is_last=True))


def test_the_library_and_the_server_give_the_turns_answer(model, llm, server):
    content = answer(model).content
    assert llm.chat(MESSAGES, PARAMS, use_tqdm=False)[0].outputs[0].text == content
    reply = server.post("chat/completions", messages=MESSAGES, temperature=0, max_tokens=200)
    assert reply["choices"][0]["message"]["content"] == content


def test_a_required_call_comes_as_events_and_leaves_the_params_alone(model):
    choice = ToolChoice(TOOLS, "hermes", is_required=True, required_name="look")
    (call,) = answer(model, tool_choice=choice).tool_calls
    assert call.name == "look"
    assert isinstance(json.loads(call.arguments)["dry"], bool)
    assert PARAMS.structured_outputs is None


def test_a_constraint_on_the_whole_reply_rules_calls_out(model):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["no"]))
    assert answer(model, params=params, tool_choice=ToolChoice(TOOLS, "hermes")).content == "no"
    with pytest.raises(InvalidRequestError, match="forces a call"):
        answer(model, params=params, tool_choice=ToolChoice(TOOLS, "hermes", is_required=True))
