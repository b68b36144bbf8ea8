"""Makes a server's random model write given replies, whatever fields a client sends."""

import json

from graft.chat.conversation import Conversation
from graft.runtime import sampling
from graft.structured.guide import Guide
from graft.structured.rules import Rules

EOS = 383
_MASK_BYTES = 48
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def call_text(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def named_events(response):
    """The events of a stream in which each is named after its type, and none is [DONE]."""
    assert response.status_code == 200, response.text
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class Actor:
    """Each request takes the next reply, and follows it until a grammar refuses a token."""

    def __init__(self, server, monkeypatch):
        self.prompts = []
        self._tokenizer = server.model.tokenizer
        self._replies = []
        render, rules, mask_after = Conversation.render, sampling._rules, Guide.mask_after

        def recorded(conversation, model):
            self.prompts.append(render(conversation, model))
            return self.prompts[-1]

        def always_rules(model, params, for_engine, reasoning):
            return rules(model, params, for_engine, reasoning) or Rules(
                None,
                for_engine,
                model.tokenizer,
                vocab_size=model.vocab_size,
                eos_token_ids=[EOS],
                min_tokens=0,
                reasoning=None,
                thinking_token_budget=None,
            )

        def scripted(guide, token_ids):
            mask = mask_after(guide, token_ids) or b"\xff" * _MASK_BYTES
            if not hasattr(guide, "rest"):
                guide.rest = self._replies.pop(0) if self._replies else []
            if guide.rest and int.from_bytes(mask, "little") >> guide.rest[0] & 1:
                return (1 << guide.rest.pop(0)).to_bytes(_MASK_BYTES, "little")
            guide.rest.clear()
            return mask

        monkeypatch.setattr(Conversation, "render", recorded)
        monkeypatch.setattr(sampling, "_rules", always_rules)
        monkeypatch.setattr(Guide, "mask_after", scripted)

    def will_say(self, *replies):
        self._replies += [[*self._tokenizer.encode(text, False), EOS] for text in replies]
