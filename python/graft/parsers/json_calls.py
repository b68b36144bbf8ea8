"""Parses tool calls written as JSON objects, as by Hermes, Llama and Mistral."""

import json

from graft.parsers.scanner import MalformedError, Reading, Scanner
from graft.parsers.values import JSON, Notation, as_json, read_items, read_value, read_whole_value
from graft.parsers.writer import Writer

NAME_CHARACTERS = r"[-.:/\w]"
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_OTHER_KEYS = ('"name"', '"type"', '"id"')


def read_llama(scanner: Scanner, writer: Writer) -> Reading[None]:
    """{"name": "f", "parameters": {"a": 1}}; ..., with or without a marker before it."""
    marker = yield from scanner.accept("<|python_tag|>", "<|python_start|>")
    yield from read_object_or_list(scanner, writer, is_marked=marker is not None)
    yield from scanner.accept(";", ",", "<|python_end|>")


def read_mistral(scanner: Scanner, writer: Writer) -> Reading[None]:
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}], or [TOOL_CALLS]f[ARGS]{"a": 1}"""
    yield from scanner.expect("[TOOL_CALLS]")
    if (yield from scanner.peek("[", "{")):
        yield from read_object_or_list(scanner, writer)
        return
    name = yield from scanner.word(NAME_CHARACTERS)
    if (yield from scanner.accept("[CALL_ID]")):
        yield from scanner.word(r"\w")
    yield from scanner.accept("[ARGS]")
    yield from read_arguments(scanner, writer, name)


def read_arguments(
    scanner: Scanner, writer: Writer, name: str, notation: Notation = JSON
) -> Reading[None]:
    """Reads the object that holds the arguments of a call to `name`."""
    if not (yield from scanner.peek("{")):
        raise MalformedError
    writer.start_call(name)
    yield from read_value(scanner, notation, writer.arguments)
    writer.end_call()


def read_object_or_list(scanner: Scanner, writer: Writer, is_marked: bool = True) -> Reading[None]:
    if (yield from scanner.expect("{", "[")) == "{":
        yield from _CallObject(scanner, writer, is_marked).read()
        return

    def item(_: str) -> Reading[None]:
        yield from scanner.expect("{")
        yield from _CallObject(scanner, writer, is_marked).read()

    if (yield from scanner.peek("]")):
        raise MalformedError
    yield from read_items(scanner, "]", item)


class _CallObject:
    """The members of one call, in any order. Arguments that follow the name are streamed.

    JSON without a marker may be an ordinary answer. It is a call only if it has arguments, has no
    other members than a call's, and names a tool that was offered.
    """

    def __init__(self, scanner: Scanner, writer: Writer, is_marked: bool) -> None:
        self._scanner = scanner
        self._writer = writer
        self._is_marked = is_marked
        self._name: str | None = None
        self._arguments: str | None = None  # stays None if they were streamed
        self._was_streamed = False

    def read(self) -> Reading[None]:
        yield from read_items(self._scanner, "}", self._read_member)
        if not self._was_streamed:
            if self._name is None or (self._arguments is None and not self._is_marked):
                raise MalformedError
            arguments = _as_object(self._arguments or "null")
            self._writer.start_call(self._name)
            self._writer.arguments(arguments)
        self._writer.end_call()

    def _read_member(self, _: str) -> Reading[None]:
        scanner = self._scanner
        if not (self._is_marked or (yield from scanner.peek(*_ARGUMENT_KEYS, *_OTHER_KEYS))):
            raise MalformedError
        key = yield from read_whole_value(scanner, JSON)
        yield from scanner.expect(":")
        if key == '"name"':
            self._set_name((yield from read_whole_value(scanner, JSON)))
        elif key not in _ARGUMENT_KEYS:
            yield from read_whole_value(scanner, JSON)
        elif self._was_streamed or self._arguments is not None:
            raise MalformedError
        elif self._name is not None and (yield from scanner.peek("{")):
            self._was_streamed = True
            self._writer.start_call(self._name)
            yield from read_value(scanner, JSON, self._writer.arguments)
        else:
            self._arguments = yield from read_whole_value(scanner, JSON)

    def _set_name(self, value: str) -> None:
        name = _string_in(value)
        if not name or not name.isprintable() or self._name is not None:
            raise MalformedError
        if not self._is_marked and name not in self._writer.schemas:
            raise MalformedError
        self._name = name


def _string_in(value: str) -> str | None:
    return json.loads(value) if value.startswith('"') else None


def _as_object(value: str) -> str:
    """Normalizes arguments to a JSON object. Models also write null, or an object in a string."""
    if value == "null":
        return "{}"
    inner = _string_in(value)
    if inner is not None:
        value = as_json(inner.encode(errors="backslashreplace").decode(), JSON) or ""
    if not value.startswith("{"):
        raise MalformedError
    return value
