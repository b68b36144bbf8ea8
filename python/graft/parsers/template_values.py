"""Turns the text of a response template's `tool_calls` field into calls."""

import json
from collections.abc import Callable
from typing import Any

import regex

from graft.base.files import Json
from graft.parsers.events import Reply, ToolCall
from graft.parsers.reply_parser import ReplyParser
from graft.parsers.tool_formats import TOOL_FORMATS
from graft.parsers.xml_calls import ANY_TYPE, allowed_types, member, typed

# A template's expressions run on the server's event loop. One that takes longer does not match.
MAX_MATCH_SECONDS = 1

_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
# In these notations a string has quotes, so the model's choice of type stands.
_QUOTING_PARSERS = ("json", "python-call-list")


def calls_in(text: str, captures: Json, field: Json, schemas: Json) -> list[ToolCall]:
    """Empty if the text is malformed. `captures` are the named groups of the field's delimiters."""
    try:
        value = VALUE_PARSERS[field.get("content", "text")](text, field.get("content_args", {}))
        if "transform" in field and field.get("transform_each"):
            value = [_filled(field["transform"], captures | item) for item in value]
        elif "transform" in field:
            value = _filled(field["transform"], captures | {"content": value})
        return [_call(one, field, schemas) for one in (value if type(value) is list else [value])]
    except Exception:  # a template is a program, and can fail in any way
        return []


def _call(call: Json, field: Json, schemas: Json) -> ToolCall:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and name.isprintable() and isinstance(arguments, dict)):
        raise ValueError("not a call")
    if "value_parser_by" not in field.get("content_args", {}):
        root, has_quotes = schemas.get(name), field.get("content") in _QUOTING_PARSERS
        for key, value in arguments.items():
            types = allowed_types(member(member(root, "properties"), key), root)
            if types != ANY_TYPE and not (has_quotes and "string" in types):
                arguments[key] = _cast(value, types)
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(name, text.encode(errors="backslashreplace").decode())  # for lone surrogates


def _cast(value: object, types: set[str]) -> object:
    if isinstance(value, list) and "array" not in types:  # from merge_duplicates
        return [_cast(item, types) for item in value]
    return json.loads(typed(value, types)) if isinstance(value, str) else value


def _filled(shape: object, names: Json) -> object:
    """`shape` with a value in the place of each string like "{content.name}"."""
    if isinstance(shape, dict):
        return {key: _filled(item, names) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, names) for item in shape]
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    value: Any = names
    for key in path[1].split("."):
        value = value[key]
    return value


def _text(text: str, options: Json) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Json) -> object:
    """JSON in which strings may have other quotes, and keys none."""
    quotes = [map(regex.escape, pair) for pair in options.get("string_delims", [])]
    forms = [f"{left}(?P<bare>.*?){right}" for left, right in quotes] + [r'"(?:[^"\\]|\\.)*+"']
    if options.get("unquoted_keys"):
        forms.append(r"(?<=[{,]\s*)(?P<bare>\w+)(?=\s*:)")

    def quoted(found: "regex.Match[str]") -> str:
        bare = found.groupdict().get("bare")
        return found[0] if bare is None else json.dumps(bare)

    pattern = regex.compile("|".join(forms), regex.DOTALL)
    try:
        return json.loads(pattern.sub(quoted, text, timeout=MAX_MATCH_SECONDS))
    except ValueError:
        if not options.get("allow_non_json"):
            raise
        return _text(text, options)


def _inner_value(text: str, parser: Json | None) -> object:
    if parser is None:
        return text
    return VALUE_PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


def _tags(text: str, options: Json) -> Json:
    by_group = options.get("value_parser_by") or {"group": None, "parsers": {}}
    values: dict[str, list[object]] = {}
    pattern = regex.compile(options["tag_pattern"], regex.DOTALL)
    for found in pattern.finditer(text, timeout=MAX_MATCH_SECONDS):
        groups = found.groupdict()
        parser = by_group["parsers"].get(groups.get(by_group["group"]), options.get("value_parser"))
        values.setdefault(found["key"], []).append(_inner_value(groups.get("value") or "", parser))
    merges = options.get("merge_duplicates")
    return {key: each if merges and each[1:] else each[-1] for key, each in values.items()}


def _lines(text: str, options: Json) -> Json:
    lines = text.split(options.get("line_sep", "\n"))
    pairs = [_text(line, options).partition(options.get("kv_sep", ":")) for line in lines]
    return {
        _text(key, options): _inner_value(_text(value, options), options.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


def _python_calls(text: str, _: Json) -> list[Json]:
    parser = ReplyParser(None, TOOL_FORMATS["pythonic"])
    reply = Reply.of(parser.push(f"<|python_start|>{text}") + parser.finish())
    if reply.content:
        raise ValueError("not a list of calls")
    return [{"name": one.name, "arguments": json.loads(one.arguments)} for one in reply.tool_calls]


VALUE_PARSERS: dict[str, Callable[[str, Json], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, options: _text(text, options).lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
