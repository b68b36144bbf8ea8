"""Structural tags: free text in which a trigger starts a part of a fixed shape."""

import re
from collections.abc import Mapping
from typing import TypeVar

from graft.base.files import Json
from graft.errors import brief
from graft.structured import lark
from graft.structured.lark import GrammarError
from graft.structured.params import Constraint

_T = TypeVar("_T")

_DESCRIPTIONS: dict[type, str] = {str: "a string", list: "a list with items", dict: "an object"}
# Each type of format, with the fields that it may have.
_FIELDS = {
    "const_string": {"value"},
    "regex": {"pattern"},
    "json_schema": {"json_schema"},
    "any_text": set(),
    "sequence": {"elements"},
    "or": {"elements"},
    "optional": {"content"},
    "star": {"content"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
}


def to_lark(tag: object, style: Constraint, special_tokens: Mapping[str, int]) -> str:
    """Takes both of vLLM's forms: `structures` with `triggers`, and a tree under `format`."""
    if isinstance(tag, dict) and "format" not in tag:
        tags = [
            {
                "begin": _field(structure, "begin", str),
                "content": {"type": "json_schema", "json_schema": structure.get("schema") or {}},
                "end": _field(structure, "end", str),
            }
            for structure in _field(tag, "structures", list)
        ]
        tag = {"format": {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}}
    writer = _Writer(style, special_tokens)
    start = writer.format(_field(tag, "format", dict), is_last=True)
    options = [] if style.forces_tokens else ['%llguidance {"no_forcing": true}']
    return "\n".join([*options, f"start: {start}", "TEXT: /(?s:.*)/", *writer.rules])


def _field(holder: object, name: str, kind: type[_T]) -> _T:
    value = holder.get(name) if isinstance(holder, dict) else None
    if not isinstance(value, kind) or value == []:
        raise GrammarError(f"{name} must be {_DESCRIPTIONS[kind]} in {brief(holder)}")
    return value


class _Writer:
    """Turns formats into expressions, and collects the rules that those need."""

    def __init__(self, style: Constraint, special_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._style = style
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def format(self, given: Json, *, is_last: bool = False) -> str:
        """Free text has no end of its own, so it may come only last or as a tag's content."""
        match _checked_type(given):
            case "const_string":
                return self._text(_field(given, "value", str))
            case "regex":
                return lark.regex(_field(given, "pattern", str))
            case "json_schema":
                return self._rule(lark.json_value(given.get("json_schema"), self._style))
            case "sequence":
                *others, last = _field(given, "elements", list)
                return " ".join([*map(self.format, others), self.format(last, is_last=is_last)])
            case "or":
                options = _field(given, "elements", list)
                return self._rule(" | ".join(self.format(one, is_last=is_last) for one in options))
            case "optional":
                return f"({self.format(_field(given, 'content', dict), is_last=is_last)})?"
            case "star":
                return f"({self.format(_field(given, 'content', dict))})*"
            case "tag":
                return self._tag(given)
            case "tags_with_separator":
                return self._separated(given)
            case "triggered_tags" if is_last:
                return self._triggered(given)
            case "any_text" if is_last:
                return "TEXT"
            case kind:
                raise GrammarError(f"{kind} is supported only where nothing follows it")

    def _tag(self, tag: Json, trigger: str = "") -> str:
        """The expression for a tag, minus `trigger`, which the preceding rule has consumed."""
        begin = self._text(_field(tag, "begin", str).removeprefix(trigger))
        _checked_type({"type": "tag"} | tag)
        content, end = _field(tag, "content", dict), _field(tag, "end", str)
        if _checked_type(content) == "any_text" and end:
            return f"{begin} {self._text_through(end)}"
        return f"{begin} {self.format(content)} {self._text(end)}"

    def _separated(self, given: Json) -> str:
        tag = self._rule(" | ".join(map(self._tag, _field(given, "tags", list))))
        separator = self._text(_field(given, "separator", str))
        tags = tag if given.get("stop_after_first") else f"{tag} ({separator} {tag})*"
        return tags if given.get("at_least_one") else f"({tags})?"

    def _triggered(self, given: Json) -> str:
        triggers, tags = _field(given, "triggers", list), _field(given, "tags", list)
        bodies: dict[str, list[str]] = {}
        for tag in tags:
            begin = _field(tag, "begin", str)
            matching = [t for t in triggers if isinstance(t, str) and t and begin.startswith(t)]
            if not matching:
                raise GrammarError(f"{brief(begin)} starts with none of the triggers")
            trigger = min(matching, key=len)
            bodies.setdefault(trigger, []).append(self._tag(tag, trigger))
        later = self._rule(
            " | ".join(f"{self._text_through(t)} ({' | '.join(b)})" for t, b in bodies.items())
        )
        is_single = given.get("stop_after_first")
        rest = f"{later} | TEXT?" if is_single else f"{later}* TEXT?"
        if not given.get("at_least_one"):
            return self._rule(rest)
        first = self._rule(" | ".join(map(self._tag, tags)))
        return first if is_single else f"{first} {rest}"

    def _text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        before = self._special.split(end)[0]
        if before == end:
            return self._rule(f"TEXT {lark.literal(end)}", "[lazy]")
        # TEXT cannot match a special token, so the first special token ends it.
        text = self._rule(f"TEXT {lark.literal(before)}", is_lexeme=True) if before else "TEXT?"
        return f"{text} {self._text(end.removeprefix(before))}"

    def _text(self, text: str) -> str:
        tokens = self._special_tokens
        pieces = filter(None, self._special.split(text))
        words = [f"<[{tokens[p]}]>" if p in tokens else lark.literal(p) for p in pieces]
        return " ".join(words) or '""'

    def _rule(self, body: str, options: str = "", *, is_lexeme: bool = False) -> str:
        name = f"{'PART' if is_lexeme else 'part'}{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name


def _checked_type(given: Json) -> str:
    kind = _field(given, "type", str)
    if kind not in _FIELDS:
        raise GrammarError(f"the type {brief(kind)} is not supported. Use {', '.join(_FIELDS)}")
    for name in given.keys() - _FIELDS[kind] - {"type"}:
        if given[name] and (name, given[name]) != ("style", "json"):
            raise GrammarError(f"{brief(name)} is not supported in {kind}")
    return kind
