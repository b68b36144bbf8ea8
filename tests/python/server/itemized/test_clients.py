"""Real clients, with only an address and a key: a turn, a stream and a tool loop for each.

Each is imported by its own tests, since that takes seconds.
"""

import asyncio
import contextlib
import json

import openai
import pydantic
import pytest
from actor import CITY, call_text
from openai.types.responses import Response
from support import OFFLINE_CLIENTS, scrape

QUESTION = "Which is warmer, Oslo or Rome?"
GREETING = "<think>Easy.</think>Hello there."
LOOP = [
    f"<think>Oslo first.</think>{call_text('weather', city='Oslo')}",
    f"And Rome.\n{call_text('weather', city='Rome')}",
    "Rome is.",
]
LITELLM_ROUTES = {
    "openai": "/v1/chat/completions",
    "openai/responses": "/v1/responses",
    "anthropic": "/v1/messages",
}
BOTH_WAYS = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def weather(city: str) -> str:
    """Today's temperature."""
    return {"Oslo": "3 degrees", "Rome": "19 degrees"}[city]


class Verdict(pydantic.BaseModel):
    city: str


@pytest.fixture(autouse=True)
def environment(qwen_server, monkeypatch):
    addresses = {"OPENAI_BASE_URL": f"{qwen_server.url}/v1", "ANTHROPIC_BASE_URL": qwen_server.url}
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    for name, value in (OFFLINE_CLIENTS | addresses | keys).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def event_loop():
    """One for all tests, since the agents keep their connections in global pools."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield loop


def assert_saw_the_loop(actor):
    """The last prompt has the question, then each call followed by its result, once."""
    *_, prompt = actor.prompts
    assert len(actor.prompts) == len(LOOP)
    steps = [QUESTION, '{"city": "Oslo"}', "3 degrees", "And Rome.", '{"city": "Rome"}', "19 deg"]
    assert [prompt.count(step) for step in steps] == [1] * len(steps)
    assert sorted(steps, key=prompt.index) == steps


@BOTH_WAYS
def test_openai(actor, streams):
    def ask(**fields):
        if not streams:
            raw = client.responses.with_raw_response.create(model="base", **fields)
            return Response.model_validate_json(raw.text)
        with client.responses.stream(model="base", **fields) as stream:
            return stream.get_final_response()

    with openai.OpenAI() as client:
        actor.will_say(*LOOP, GREETING)
        tools = [{"type": "function", "name": "weather", "parameters": CITY}]
        reply = ask(input=QUESTION, tools=tools)
        while calls := [item for item in reply.output if item.type == "function_call"]:
            results = [
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": weather(**json.loads(call.arguments)),
                }
                for call in calls
            ]
            reply = ask(input=results, tools=tools, previous_response_id=reply.id)
        assert reply.output_text == "Rome is."
        assert_saw_the_loop(actor)
        assert "Oslo first." in actor.prompts[-1]
        assert ask(input="Hi").output_text == "Hello there."


@BOTH_WAYS
def test_openai_agents(actor, event_loop, streams):
    import agents

    async def ask(text, **settings):
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", model="base", **settings)
        if not streams:
            return (await agents.Runner.run(agent, text)).final_output
        result = agents.Runner.run_streamed(agent, text)
        events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        deltas = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert isinstance(result.final_output, Verdict) or deltas.endswith(result.final_output)
        return result.final_output

    async def run():
        actor.will_say(*LOOP, GREETING, '{"city": "Rome"}')
        assert await ask(QUESTION, tools=[agents.function_tool(weather)]) == "Rome is."
        assert_saw_the_loop(actor)
        assert await ask("Hi") == "Hello there."
        assert await ask(QUESTION, output_type=Verdict) == Verdict(city="Rome")

    event_loop.run_until_complete(run())


@BOTH_WAYS
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(actor, event_loop, provider, streams):
    import pydantic_ai

    async def ask(text, **settings):
        agent = pydantic_ai.Agent(f"{provider}:base", **settings)
        if not streams:
            return (await agent.run(text)).output
        async with agent.run_stream_events(text) as stream:
            events = [event async for event in stream]
        assert any(isinstance(event, pydantic_ai.PartStartEvent) for event in events)
        return events[-1].result.output

    async def run():
        actor.will_say(*LOOP, GREETING)
        assert await ask(QUESTION, tools=[weather]) == "Rome is."
        assert_saw_the_loop(actor)
        assert "Oslo first." in actor.prompts[-1]
        assert await ask("Hi") == "Hello there."
        actor.will_say('[{"name": "final_result", "parameters": {"city": "Rome"}}]')
        assert await ask(QUESTION, output_type=Verdict) == Verdict(city="Rome")

    event_loop.run_until_complete(run())


@BOTH_WAYS
def test_anthropic(actor, streams):
    import anthropic

    question = {"role": "user", "content": QUESTION}
    fields = {"model": "base", "max_tokens": 1024, "messages": [question]}
    with anthropic.Anthropic() as client:
        actor.will_say(*LOOP, GREETING)
        tools = [anthropic.beta_tool(weather)]
        runner = client.beta.messages.tool_runner(**fields, tools=tools, stream=streams)
        assert [block.text for block in runner.until_done().content] == ["Rome is."]
        assert_saw_the_loop(actor)
        assert "Oslo first." in actor.prompts[-1]
        if streams:
            with client.messages.stream(**fields) as stream:
                assert "".join(stream.text_stream) == "Hello there."
                reply = stream.get_final_message()
        else:
            raw = client.messages.with_raw_response.create(**fields)
            reply = anthropic.types.Message.model_validate(raw.json())
        assert [block.type for block in reply.content] == ["thinking", "text"]
        num_input = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        count = client.messages.count_tokens(model="base", messages=[question])
        assert count.input_tokens == num_input


@BOTH_WAYS
@pytest.mark.parametrize("route", LITELLM_ROUTES)
@pytest.mark.filterwarnings("ignore")  # pydantic warns of how LiteLLM uses its own types
def test_litellm(actor, qwen_server, route, streams):
    import litellm

    def ask(messages, **fields):
        fields |= {"model": f"{route}/base", "messages": messages}
        if not streams:
            return litellm.completion(**fields).choices[0].message
        chunks = list(litellm.completion(**fields, stream=True))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    def num_replies():
        return scrape(qwen_server)("http_requests_total", handler=LITELLM_ROUTES[route]) or 0

    before = num_replies()
    actor.will_say(*LOOP, GREETING)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    messages = [{"role": "user", "content": QUESTION}]
    while (reply := ask(messages, tools=tools)).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert reply.content == "Rome is."
    assert_saw_the_loop(actor)
    assert ask([{"role": "user", "content": "Hi"}]).content == "Hello there."
    assert num_replies() == before + len(LOOP) + 1
