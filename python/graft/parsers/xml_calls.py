"""The calls of Qwen3-Coder, GLM and Muse Glimmer, whose values are plain text between tags."""

from collections.abc import Callable
from functools import partial
from typing import Any

from graft.parsers.json_calls import NAME_CHARACTERS
from graft.parsers.scanner import MalformedError, Reading, Scanner, Sink
from graft.parsers.values import JSON, PYTHON, as_json, escaped
from graft.parsers.writer import Writer

# The line breaks around a value belong to the tags. Models sometimes leave out the closing one.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
_TYPE_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
ANY_TYPE = frozenset({"string", "number", *_TYPE_BY_INITIAL.values()})


def read_qwen_xml(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""
    yield from scanner.accept("<tool_call>")
    yield from scanner.expect("<function=")
    name = yield from scanner.word(NAME_CHARACTERS)
    yield from scanner.expect(">")
    root = writer.schemas.get(name)
    writer.start_call(name)
    writer.arguments("{")
    properties = member(root, "properties")
    unwritten = set(properties) if isinstance(properties, dict) else None
    separator = ""
    while (yield from scanner.expect("<parameter=", "</function>")) == "<parameter=":
        key = (yield from scanner.word("[^<>\n]")).rstrip()
        yield from scanner.expect(">")
        writer.arguments(f'{separator}"{escaped(key)}": ')
        separator = ", "
        unwritten = unwritten and unwritten - {key}
        yield from scanner.accept("\n", skip_space=False)
        yield from _read_value(writer, root, key, partial(_read_text, scanner, unwritten))
    writer.arguments("}")
    writer.end_call()
    yield from scanner.accept("</tool_call>")


def read_glm(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"""
    yield from scanner.expect("<tool_call>")
    name = yield from scanner.word(NAME_CHARACTERS)
    tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>")
    yield from _read_pairs(scanner, writer, name, tags)


def read_muse(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<atem:invoke name="f"><atem:parameter name="a">1</atem:parameter></atem:invoke>, repeated."""
    invoke = '<atem:invoke name="'
    tags = ('<atem:parameter name="', '"', ">", "</atem:parameter>", "</atem:invoke>")
    yield from scanner.expect("<atem:function_calls>")
    yield from scanner.expect(invoke)
    while True:
        name = yield from scanner.word(NAME_CHARACTERS)
        yield from scanner.expect('">')
        yield from _read_pairs(scanner, writer, name, tags)
        if (yield from scanner.accept(invoke, "</atem:function_calls>")) != invoke:
            return


def _read_pairs(
    scanner: Scanner, writer: Writer, name: str, tags: tuple[str, ...]
) -> Reading[None]:
    """Reads the arguments of a call to `name`, and the tag that ends the call."""
    key_begin, key_end, value_begin, value_end, call_end = tags

    def read_text(sink: Sink) -> Reading[None]:
        while (yield from scanner.until((value_end,), sink)):
            yield from scanner.expect(value_end)
            if (yield from scanner.peek(key_begin, call_end)):
                return
            sink(value_end)
        raise MalformedError

    if not (yield from scanner.peek(key_begin, call_end)):
        raise MalformedError
    writer.start_call(name)
    writer.arguments("{")
    separator = ""
    while (yield from scanner.expect(key_begin, call_end)) == key_begin:
        key = (yield from scanner.word('[^<>"\n]')).rstrip()
        yield from scanner.expect(key_end)
        yield from scanner.expect(value_begin)
        writer.arguments(f'{separator}"{escaped(key)}": ')
        separator = ", "
        yield from _read_value(writer, writer.schemas.get(name), key, read_text)
    writer.arguments("}")
    writer.end_call()


def _read_value(
    writer: Writer, root: object, key: str, read_text: Callable[[Sink], Reading[None]]
) -> Reading[None]:
    """Writes a parameter's text as the type that its schema gives. Strings are streamed."""
    types = allowed_types(member(member(root, "properties"), key), root)
    if types <= {"string"}:
        writer.arguments('"')
        yield from read_text(lambda text: writer.arguments(escaped(text)))
        writer.arguments('"')
    else:
        pieces: list[str] = []
        yield from read_text(pieces.append)
        writer.arguments(typed("".join(pieces), types))


def _read_text(scanner: Scanner, next_keys: set[str] | None, sink: Sink) -> Reading[None]:
    """Reads a value. Values are unescaped, so a tag ends one only if a valid next part follows.

    `next_keys` are the parameters that may still come, or None if any may.
    """
    while tag := (yield from scanner.until(_VALUE_ENDS, sink)):
        yield from scanner.accept(tag, skip_space=False)
        if tag.endswith("</parameter>"):
            if (yield from scanner.peek("<parameter=", "</function>")):
                return
        elif (yield from _starts_next_part(scanner, tag, next_keys)):
            scanner.unread(tag)
            return
        sink(tag)
    raise MalformedError


def _starts_next_part(scanner: Scanner, tag: str, next_keys: set[str] | None) -> Reading[bool]:
    if tag.endswith("</function>"):
        return (yield from scanner.peek("</tool_call>", "<tool_call>", "<function=", "")) != ""
    return next_keys is None or bool((yield from scanner.peek(*(f"{k}>" for k in next_keys))))


def typed(text: str, types: set[str]) -> str:
    """`text` as JSON of one of `types` if it parses as one, and otherwise as a JSON string."""
    value = as_json(text, JSON) or as_json(text, PYTHON)
    if value and value[0] != '"' and _TYPE_BY_INITIAL.get(value[0], "number") in types:
        return value
    return f'"{escaped(text)}"'


def allowed_types(schema: Any, root: Any) -> set[str]:  # noqa: ANN401
    """The JSON types that a schema allows. Integers count as numbers."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
        if "$ref" in schema:
            parts.append(referenced(root, str(schema["$ref"])))
        if "type" in schema:
            types |= {"number" if one == "integer" else str(one) for one in _listed(schema["type"])}
        elif parts:
            pending += parts
        else:
            choices = _listed(schema.get("enum", schema.get("const")))
            is_text = choices and all(isinstance(choice, str) for choice in choices)
            types |= {"string"} if is_text else ANY_TYPE
    return types


def referenced(root: object, reference: str) -> object:
    for key in reference.split("/")[1:]:
        root = member(root, key)
    return root


def member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
