"""Parses tool calls written as Python calls, as by Llama, LFM2 and OLMo 3."""

from graft.parsers.json_calls import NAME_CHARACTERS
from graft.parsers.scanner import MalformedError, Reading, Scanner
from graft.parsers.values import PYTHON, escaped, read_items, read_value
from graft.parsers.writer import Writer


def read_pythonic(scanner: Scanner, writer: Writer) -> Reading[None]:
    """[f(a=1), g(b="x")]. Without a leading marker, the names must be tools of the request."""
    marker = yield from scanner.accept("<|python_tag|>", "<|python_start|>")
    yield from _read_list(scanner, writer, is_marked=marker is not None)
    yield from scanner.accept("<|python_end|>")


def read_lfm2(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<|tool_call_start|>[f(a=1), g(b="x")]<|tool_call_end|>"""
    yield from scanner.expect("<|tool_call_start|>")
    yield from _read_list(scanner, writer)
    yield from scanner.accept("<|tool_call_end|>")


def read_olmo3(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<function_calls>f(a=1)</function_calls>, with one call on each line."""
    yield from scanner.expect("<function_calls>")
    yield from _read_call(scanner, writer)
    while (yield from scanner.peek("</function_calls>", "")) == "":
        yield from _read_call(scanner, writer)
    yield from scanner.accept("</function_calls>")


def _read_list(scanner: Scanner, writer: Writer, is_marked: bool = True) -> Reading[None]:
    yield from scanner.expect("[")
    if (yield from scanner.peek("]")):
        raise MalformedError
    yield from read_items(scanner, "]", lambda _: _read_call(scanner, writer, is_marked))


def _read_call(scanner: Scanner, writer: Writer, is_marked: bool = True) -> Reading[None]:
    def argument(separator: str) -> Reading[None]:
        key = yield from scanner.word(r"[-\w]")
        yield from scanner.expect("=")
        writer.arguments(f'{separator}"{escaped(key)}": ')
        yield from read_value(scanner, PYTHON, writer.arguments)

    name = yield from scanner.word(NAME_CHARACTERS)
    if not is_marked and name not in writer.schemas:
        raise MalformedError
    yield from scanner.expect("(")
    writer.start_call(name)
    writer.arguments("{")
    yield from read_items(scanner, ")", argument)
    writer.arguments("}")
    writer.end_call()
