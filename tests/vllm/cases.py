"""The requests that compare.py sends, and the differences that docs/guides/from-vllm.md lists."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    name: str
    path: str
    body: dict[str, Any] | None = None
    is_exact: bool = True


# Tokens that are whole ASCII characters, so that only the cases meant to meet broken ones do.
_LETTERS = list(range(64, 90))
_GREEDY = {"temperature": 0, "max_tokens": 8, "allowed_token_ids": _LETTERS}
_MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
_SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": _SCHEMA}}]
_CALL = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": "{}"}}
# Blanks are discouraged, or the tiny model would write little else.
_SHAPED = {
    "allowed_token_ids": None,
    "max_tokens": 200,
    "logit_bias": {"197": -100, "198": -100, "201": -100, "220": -100},
}
_IDS = {"return_tokens_as_token_ids": True}

_BOTH = {
    "plain": {},
    "any tokens": {"allowed_token_ids": None, "max_tokens": 30},
    "nulls": dict.fromkeys(["stop", "seed", "top_p", "logit_bias", "user", "response_format"]),
    "unknown field": {"colour": "red"},
    "token ids": {"return_token_ids": True},
    "stop string": {"allowed_token_ids": [64], "stop": "aaa"},
    "stop string kept": {
        "allowed_token_ids": [64],
        "stop": "aaa",
        "include_stop_str_in_output": True,
    },
    "stop token": {"stop_token_ids": _LETTERS[:-1], "min_tokens": 3},
    "end token": {"allowed_token_ids": [383]},
    "other end token": {"allowed_token_ids": [380]},
    "ignore_eos": {"allowed_token_ids": [383], "ignore_eos": True, "skip_special_tokens": False},
    "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -1},
    "logit_bias": {"logit_bias": {"70": 3, "71": -200}},
    "bad_words": {"bad_words": list("abcdefghijklmnopq")},
    "truncation": {"truncate_prompt_tokens": 3, "return_token_ids": True},
    "right truncation": {"truncate_prompt_tokens": 3, "truncation_side": "right"},
    "prompt_logprobs": {"prompt_logprobs": 0},
    "repetition": {
        "allowed_token_ids": [64],
        "repetition_detection": {"max_pattern_size": 2, "min_count": 3},
    },
    "priority": {"priority": 1},
    "cache_salt": {"cache_salt": "a"},
    "choice": _SHAPED | {"structured_outputs": {"choice": ["x", "y"]}},
    "regex": _SHAPED | {"structured_outputs": {"regex": "[0-9]{4}"}},
    "grammar": _SHAPED | {"structured_outputs": {"grammar": 'root ::= [0-9] "!" [0-9]'}},
    "guided_choice": {"guided_choice": ["x"], "allowed_token_ids": None},
}
_BOTH_SAMPLED = {
    "n": {"n": 3, "temperature": 1, "seed": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.01},
    "json_schema": _SHAPED
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    "json_object": {"allowed_token_ids": None, "response_format": {"type": "json_object"}},
}
_COMPLETIONS = {
    "many prompts": {"prompt": ["a", "the root"]},
    "id prompts": {"prompt": [[1, 2], [3]]},
    "default length": {"max_tokens": None},
    "logprobs": _IDS | {"logprobs": 2},
    "logprobs as text": {"logprobs": 0},
    "chosen logprobs": _IDS | {"logprobs": 1, "logprob_token_ids": [5, 6]},
    "echo": {"echo": True},
    "echo with logprobs": {"prompt": [64, 65, 66], "echo": True, "logprobs": 0},
    "echo alone": {"prompt": [64, 65, 66], "echo": True, "logprobs": 0, "max_tokens": 0},
}
_CHATS = {
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
    "max_completion_tokens": {"max_completion_tokens": 2},
    "logprobs": {"logprobs": True},
    "top_logprobs": _IDS | {"logprobs": True, "top_logprobs": 2},
    "chosen logprobs": _IDS | {"logprobs": True, "logprob_token_ids": [5, 6]},
    "prompt text": {"return_prompt_text": True},
    "continued": {
        "messages": [*_MESSAGES, {"role": "assistant", "content": "Well"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "echo": True,
    },
    "auto": {"tools": _TOOLS},
    "none": {"tools": _TOOLS, "tool_choice": "none"},
    "history": {
        "tools": _TOOLS,
        "messages": [
            *_MESSAGES,
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Wet"},
        ],
    },
}
_CHATS_SAMPLED = {
    "required": _SHAPED
    | {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    "named": _SHAPED
    | {"tools": _TOOLS, "tool_choice": {"type": "function", "function": {"name": "rain"}}},
}
_BAD = {
    "model": {"model": "nobody"},
    "temperature": {"temperature": 3},
    "type": {"temperature": "hot"},
    "top_p": {"top_p": 0},
    "n": {"n": 2},
    "no tokens": {"max_tokens": 0},
    "too many tokens": {"max_tokens": 1024, "allowed_token_ids": [383]},
    "min_tokens": {"min_tokens": 9},
    "empty stop": {"stop": [""]},
    "logit_bias": {"logit_bias": {"999": 1}},
    "allowed ids": {"allowed_token_ids": [999]},
    "prompt_logprobs": {"prompt_logprobs": 21},
    "streamed prompt_logprobs": {"prompt_logprobs": 1, "stream": True},
    "stream_options": {"stream_options": {"include_usage": True}},
    "two constraints": {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    "regex": {"structured_outputs": {"regex": "("}},
    "schema": {"structured_outputs": {"json": {"type": "strng"}}},
    "response_format": {"response_format": {"type": "json_schema"}},
    "thinking budget": {"thinking_token_budget": 1},
}
_BAD_COMPLETIONS = {
    "long prompt": {"prompt": [1] * 1025},
    "no prompt": {"prompt": None},
    "token": {"prompt": [999]},
    "suffix": {"suffix": "a"},
    "logprobs": {"logprobs": 21},
}
_BAD_CHATS = {
    "no messages": {"messages": None},
    "top_logprobs": {"top_logprobs": 2},
    "empty tools": {"tools": []},
    "choice without tools": {"tool_choice": "required"},
    "auto without tools": {"tool_choice": "auto"},
    "unknown tool": {"tools": _TOOLS, "tool_choice": {"function": {"name": "sun"}}},
    "template": {"chat_template": "{{ 1 }}"},
}
_SCORING = {"query": "The root", "items": [" feeds", " bears"], "label_token_ids": [64, 65]}


def _generating(
    route: str,
    base: dict[str, Any],
    exact: dict[str, Any],
    loose: dict[str, Any],
    bad: dict[str, Any],
) -> list[Case]:
    path, base = f"/v1/{route}", _GREEDY | base
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    cases = [Case(f"{route}, bad {name}", path, base | fields) for name, fields in bad.items()]
    for name, fields in (exact | loose).items():
        cases.append(Case(f"{route}, {name}", path, base | fields, name in exact))
        cases.append(
            Case(f"{route}, {name}, streamed", path, base | fields | stream, name in exact)
        )
    return cases


CASES = [
    *_generating(
        "completions",
        {"prompt": "The root"},
        _BOTH | _COMPLETIONS,
        _BOTH_SAMPLED,
        _BAD | _BAD_COMPLETIONS,
    ),
    *_generating(
        "chat/completions",
        {"messages": _MESSAGES},
        _BOTH | _CHATS,
        _BOTH_SAMPLED | _CHATS_SAMPLED,
        _BAD | _BAD_CHATS,
    ),
    Case("tokenize", "/tokenize", {"prompt": "The root é", "return_token_strs": True}),
    Case("tokenize, empty", "/tokenize", {"prompt": "", "add_special_tokens": False}),
    Case("tokenize, long", "/tokenize", {"prompt": "a" * 2000}),
    Case("tokenize, messages", "/tokenize", {"messages": _MESSAGES, "tools": _TOOLS}),
    Case("tokenize, bad model", "/tokenize", {"prompt": "a", "model": "nobody"}),
    Case("tokenize, bad body", "/tokenize", {}),
    Case("detokenize", "/detokenize", {"tokens": [379, 64, 65]}),
    Case("detokenize, bad token", "/detokenize", {"tokens": [999]}),
    Case("tokenizer_info", "/tokenizer_info"),
    Case("scoring", "/generative_scoring", _SCORING),
    Case("scoring, raw", "/generative_scoring", _SCORING | {"apply_softmax": False}),
    Case("scoring, item first", "/generative_scoring", _SCORING | {"item_first": True}),
    Case("scoring, bad label", "/generative_scoring", _SCORING | {"label_token_ids": [999]}),
    Case("scoring, bad length", "/generative_scoring", _SCORING | {"query": [1] * 1024}),
    Case("models", "/v1/models"),
    Case("health", "/health"),
    Case("version", "/version"),
    Case("load", "/load"),
    Case("bad route", "/v1/nothing"),
    Case("bad method", "/v1/completions"),
]

# A pattern for lines of compare.py's output, and the difference that explains them.
EXPECTED = {
    r"too many tokens \.status: 200": "vLLM 0.33 shortens a reply that would not fit",
    r"auto without tools \.status: 400": "auto needs no tools",
    r"^(detokenize, bad token|scoring, bad length) \.status: 200": "nothing is dropped silently",
    r", guided_choice": "the old names are enforced",
    r"error\.param: (None|'body\.\w+') in vLLM": "param is always the field's name",
    r"(no prompt|no messages|tokenize, bad body) \.body\.error\.type": "a missing field's type",
    r"^bad (route|method) \.body\.(detail|error):": "an unknown route gets the usual error body",
    r"details\.created_cache_tokens": "usage has no counts beyond cached_tokens",
    r"(top_logprobs|chosen logprobs).*top_logprobs\[\]\.bytes": "bytes are the token's own",
    r"(echo|continued).*\.prompt_(token_ids|logprobs): ": "echo brings other prompt fields",
    r"prompt_logprobs, streamed .*prompt_logprobs: only in graft": "a stream has prompt_logprobs",
    r"^chat/completions, any tokens.*\.content: ": "an unfinished last character is U+FFFD",
    r"^tokenizer_info .*only in vLLM": "tokenizer_info has only stored settings",
}
