"""Each value deep within a full request, where schemathesis seldom reaches, is replaced in turn."""

import pytest
from actor import CITY

ODD_VALUES = [None, "", -1, [], {}, [None]]
TEXT = {"type": "text", "text": "a"}
INPUT_TEXT = {"type": "input_text", "text": "a"}
FULL = {
    "/v1/responses/input_tokens": {
        "input": [
            {"role": "user", "content": [INPUT_TEXT]},
            {"type": "reasoning", "id": "a", "summary": [{"type": "summary_text", "text": "a"}]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [INPUT_TEXT]},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": {}}},
    },
    "/v1/messages/count_tokens": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}


def variants(value):
    """Copies of a list or an object, with one value at any depth replaced."""
    for key in range(len(value)) if isinstance(value, list) else value:
        deeper = variants(value[key]) if isinstance(value[key], list | dict) else ()
        for other in (*ODD_VALUES, *deeper):
            changed = value.copy()
            changed[key] = other
            yield changed


@pytest.mark.parametrize("path", FULL)
def test_no_value_gives_a_server_error(qwen_server, path):
    assert qwen_server.http.post(path, json=FULL[path]).status_code == 200
    for body in variants(FULL[path]):
        assert qwen_server.http.post(path, json=body).status_code in (200, 400, 404), body
