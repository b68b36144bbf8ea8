"""Makes a server's random model write a given reply, and asks for it both whole and streamed."""

from unittest import mock

from graft.structured.guide import Guide

EOS = 383
MESSAGES = [{"role": "user", "content": "Rain?"}]
_MASK_AFTER = Guide.mask_after


def follow(served, text):
    """A context in which the model writes `text`, up to the first token that a grammar refuses."""
    wanted = [*served.model.tokenizer.encode(text, False), EOS]

    def mask_after(guide, token_ids):
        mask = _MASK_AFTER(guide, token_ids) or b"\xff" * 48
        rest = vars(guide).setdefault("rest", list(wanted))
        if rest and int.from_bytes(mask, "little") >> rest[0] & 1:
            return (1 << rest.pop(0)).to_bytes(48, "little")
        rest.clear()
        return mask

    return mock.patch.object(Guide, "mask_after", mask_after)


def ask(served, opening=None, **fields):
    """The whole reply's choice, once the same request has streamed the same message."""
    extra = {"thinking_token_budget": 500} | fields.pop("extra_body", {})  # so there is a guide
    if opening is not None:
        extra["chat_template_kwargs"] = {"opening": opening}
    fields = {"model": "base", "messages": MESSAGES, "seed": 1, "extra_body": extra} | fields
    (choice,) = served.client.chat.completions.create(**fields).choices
    deltas, calls = [], {}
    for chunk in served.client.chat.completions.create(**fields, stream=True):
        deltas.append(chunk.choices[0].delta)
        for call in deltas[-1].tool_calls or []:
            assert bool(call.id) == bool(call.function.name) == (call.index not in calls)
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    for name in ("content", "reasoning"):
        streamed = "".join(getattr(delta, name, None) or "" for delta in deltas)
        assert streamed == (getattr(choice.message, name) or "")
    assert [call for call in calls.values() if call[1].endswith("}")] == calls_of(choice)
    assert chunk.choices[0].finish_reason == choice.finish_reason
    return choice


def calls_of(choice):
    return [[c.function.name, c.function.arguments] for c in choice.message.tool_calls or []]
