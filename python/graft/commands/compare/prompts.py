"""Reads a file of prompts: text with one to a line, JSONL, or a JSON list."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft.base.files import Json
from graft.errors import OptionError, brief

_PROMPT_FIELDS = ("prompt", "messages", "text", "prompt_token_ids", "query", "input")
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # concatenated files contain byte order marks


@dataclass(frozen=True)
class Example:
    number: int  # its line number, or its position in a JSON list
    where: str  # for errors
    prompt: str | list[int] = ""  # text or token ids, unless it has messages
    messages: list[Json] | None = None
    label: object = None  # the true label, as written in the file
    documents: Sequence[str] = ()  # to rank for the prompt

    @property
    def text(self) -> str:
        if self.messages:
            return "\n".join(
                f"{m.get('role')}: {_text_of(m.get('content'))}" for m in self.messages
            )
        return str(self.prompt)


def read_examples(
    file: str, *, as_chat: bool = False, prompt_field: str | None = None, label_field: str = "label"
) -> list[Example]:
    examples = []
    for number, where, record in _records(Path(os.path.expanduser(file))):
        fields = _fields_of(record, prompt_field)
        source = _source_of(fields, prompt_field, where)
        if as_chat and isinstance(source, str):
            source = [{"role": "user", "content": source}]
        prompt, messages = ("", source) if _is_conversation(source) else (source, None)
        label, documents = fields.get(label_field), _documents_of(fields)
        examples.append(Example(number, where, prompt, messages, label, documents))
    if not examples:
        raise OptionError(f"{file}: holds no prompts. Write one to a line.")
    return examples


def _records(path: Path) -> Iterator[tuple[int, str, object]]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise OptionError(
            f'{path}: tables are not read. Save it as JSONL, with lines like {{"prompt": "..."}}.'
        )
    text = _read(path)
    if suffix not in _JSON_SUFFIXES and not _STARTS_AS_JSON.match(text):
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if _skip(line) < len(line)]
        return ((number, f"{path}, line {number}", line) for number, line in lines)
    values = list(_json_values(text, path))
    only = values[0][1] if len(values) == 1 else None
    if isinstance(only, list) and not _is_conversation(only) and not _is_token_ids(only):
        return ((number, f"{path}, item {number}", item) for number, item in enumerate(only, 1))
    return ((number, f"{path}, line {number}", value) for number, value in values)


def _read(path: Path) -> str:
    """Reads once, since the file may be a pipe."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise OptionError(f"{path}: cannot be read: {error.strerror}. Check --prompts.") from error
    except UnicodeError as error:
        raise OptionError(f"{path}: is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise OptionError(f"{path}: is not UTF-8 text (it has zero bytes). Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _skip(text: str, start: int = 0) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Yields (starting line number, value). A value may span several lines."""
    decoder = json.JSONDecoder(strict=False)
    line, previous, end = 1, 0, 0
    while (start := _skip(text, end)) < len(text):
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise OptionError(
                f"{path}, line {line}: is not valid JSON ({error}). Correct or remove it."
            ) from error
        yield line, value


def _fields_of(record: object, prompt_field: str | None) -> Json:
    if not isinstance(record, dict):
        return {prompt_field or "prompt": record}
    body = record.get("body")  # a line of an OpenAI batch
    return record | body if isinstance(body, dict) else record


def _source_of(fields: Json, prompt_field: str | None, where: str) -> Any:  # noqa: ANN401
    names = [prompt_field] if prompt_field else _PROMPT_FIELDS
    source = next((fields[name] for name in names if fields.get(name) is not None), None)
    if source is None:
        raise OptionError(
            f"{where}: has no {' or '.join(map(repr, names))} among {brief(list(fields))}. Name "
            "the field with --prompt-field."
        )
    if _is_conversation(source):
        # Training data ends with the assistant's answer. Drop it, so that the model generates one.
        return source[:-1] if len(source) > 1 and source[-1]["role"] == "assistant" else source
    if _is_token_ids(source) or (isinstance(source, str) and source):
        return source
    raise OptionError(
        f"{where}: the prompt is {brief(source)}. Give text, chat messages or token ids."
    )


def _documents_of(fields: Json) -> list[str]:
    """Empty unless they are all texts, each perhaps as {"text": ...}."""
    given = fields.get("documents")
    items = given if isinstance(given, list) else []
    texts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in items]
    return texts if all(isinstance(text, str) for text in texts) else []


def _is_conversation(value: object) -> bool:
    return _is_list_of(value, lambda item: isinstance(item, dict) and "role" in item)


def _is_token_ids(value: object) -> bool:
    return _is_list_of(value, lambda item: type(item) is int)


def _is_list_of(value: object, is_item: Callable[[object], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_item, value))


def _text_of(content: object) -> str:
    if not isinstance(content, list):
        return str(content or "")
    parts = (part if isinstance(part, dict) else {"text": part} for part in content)
    return " ".join(str(part.get("text", f"[{part.get('type')}]")) for part in parts)
