"""Dataclasses whose fields are both keyword arguments and flags, and are checked alike."""

# Fields are made by helpers that stand for values of every type, as dataclasses.field() does.
# ruff: noqa: ANN401

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, TypeVar

from graft.errors import OptionError, brief

logger = logging.getLogger(__name__)

AUTO = -1
NO_PLUG_INS = "graft loads no Python plug-ins. Leave it out."
_INT32_MAX = 2**31 - 1

_Options = TypeVar("_Options", bound="Options")
Parse = Callable[[str], object]


def parse_size(text: str) -> int:
    """Reads a count as vLLM does: 8k is 8000, 8K is 8192, and auto is -1."""
    if text.strip().lower() in ("auto", "-1"):
        return AUTO
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT]?)", text.strip().replace("_", ""))
    if match:
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        value = Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1 if suffix else 0)
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{brief(text)} is not a whole number such as 8192, 8K or 8k")


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{brief(text)} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{brief(text)} is not a JSON object")
    return value


def parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _INT32_MAX:
            return float(text)
    raise argparse.ArgumentTypeError(f"{brief(text)} is not a number of seconds")


def lenient_count(name: str, value: Any) -> int | None:
    """For a count that must never stop a start. What is not one draws a warning, and gives None."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if int(value) >= 1:
            return min(int(value), _INT32_MAX)
    if value is not None:
        logger.warning(
            "%s is not acted on. It must be at least 1, not %s.", _flag_of(name), brief(value)
        )
    return None


@dataclass(frozen=True)
class _Flag:
    parse: Parse  # `bool` makes a switch, with a --no- form
    help: str
    short: str | None = None
    metavar: str | None = None
    limits: tuple[int, int] | None = None
    choices: Sequence[str] = ()
    is_list: bool = False
    accumulates: bool = False  # a list that grows, rather than starts anew, with each flag
    is_secret: bool = False
    has_effect: bool = True
    refusal: str | None = None  # for a refused flag: the cause and the remedy
    unmet: str | None = None  # for a flag with no effect: the warning that its request is not met


def option(parse: Parse, description: str, *, default: object = None, **rest: Any) -> Any:
    flag = _Flag(parse, description, **rest)
    return dataclasses.field(default=default, metadata={"flag": flag})


def switch(description: str) -> Any:
    return option(bool, description, default=False)


def count(description: str, low: int = 1, high: int = _INT32_MAX, **rest: Any) -> Any:
    return option(parse_size, description, limits=(low, high), metavar="N", **rest)


def seconds(description: str, **rest: Any) -> Any:
    return option(parse_seconds, description, metavar="SECONDS", **rest)


def choice(description: str, *choices: str) -> Any:
    """One of `choices`, of which the first is the default."""
    return option(str, description, default=choices[0], choices=choices)


def no_effect(parse: Parse, **rest: Any) -> Any:
    """A vLLM option that only tunes vLLM's runtime. graft accepts it and logs that it is unused."""
    return option(parse, argparse.SUPPRESS, has_effect=False, **rest)


def refused(refusal: str, parse: Parse = str, **rest: Any) -> Any:
    """A vLLM option for behaviour that graft lacks. Only its default value is accepted."""
    return option(parse, argparse.SUPPRESS, refusal=refusal, **rest)


class Options:
    """The base of a dataclass of options. Passing None for a field selects its default."""

    help_title: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, "dataclasses.Field[Any]"]]

    def __post_init__(self) -> None:
        for name, flag in self._flags().items():
            value, default = getattr(self, name), self.__dataclass_fields__[name].default
            if flag.refusal and value != default and not _asks_for_nothing(value):
                raise OptionError(f"{name} ({_flag_of(name)}) is not supported. {flag.refusal}")
            setattr(self, name, default if value is None else _checked(name, flag, value))

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.shown().items())
        return f"{type(self).__name__}({', '.join(given)})"

    def shown(self) -> dict[str, Any]:
        """The values that are set, without secrets."""
        secrets = [name for name, flag in self._flags().items() if flag.is_secret]
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {k: v for k, v in values.items() if v is not None and k not in secrets}

    def without_effect(self) -> list[str]:
        """The arguments that were given and mean nothing to graft."""
        names = [name for name, flag in self._flags().items() if not flag.has_effect]
        return [name for name in names if getattr(self, name) is not None]

    def log_unused(self) -> None:
        if unused := self.without_effect():
            logger.info("These options have no effect in graft: %s", ", ".join(unused))
        flags = self._flags()
        for name in unused:
            if flags[name].unmet and not _is_usual_default(name, getattr(self, name)):
                logger.warning("%s is not acted on. %s", _flag_of(name), flags[name].unmet)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group(cls.help_title)
        for name, flag in cls._flags().items():
            _add_flag(group, name, flag)

    @classmethod
    def add_some_cli_args(cls, parser: argparse.ArgumentParser, names: Container[str]) -> None:
        for name, flag in cls._flags().items():
            if name in names:
                _add_flag(parser, name, flag)

    @classmethod
    def from_cli_args(cls: type[_Options], args: argparse.Namespace) -> _Options:
        names = [field.name for field in dataclasses.fields(cls) if field.init]
        return cls(**{name: getattr(args, name) for name in names if name in args})

    @classmethod
    def _flags(cls) -> dict[str, _Flag]:
        return {f.name: f.metadata["flag"] for f in dataclasses.fields(cls) if f.metadata}


def _asks_for_nothing(value: object) -> bool:
    return value is None or value is False or value in ([], {})


def _is_usual_default(name: str, value: object) -> bool:
    is_count = name.endswith("parallel_size") or name == "nnodes"
    usual = ("1",) if is_count else ("0", "0.0", "auto", "hf", "none")
    return _asks_for_nothing(value) or str(value) in usual


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flag(parser: "argparse._ActionsContainer", name: str, flag: _Flag) -> None:
    how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if flag.parse is not bool:
        metavar = "JSON" if flag.parse is parse_json_object else "|".join(flag.choices)
        how = {"type": flag.parse, "metavar": flag.metavar or metavar or "TEXT"}
    if flag.is_list:
        how |= {"nargs": "+", "action": "extend" if flag.accumulates else "store"}
    parser.add_argument(*filter(None, [_flag_of(name), flag.short]), help=flag.help, **how)


def _checked(name: str, flag: _Flag, value: Any) -> Any:
    if not flag.is_list:
        return _checked_item(name, flag, value)
    items = value if isinstance(value, list | tuple) else [value]
    return [_checked_item(name, flag, item) for item in items]


def _checked_item(name: str, flag: _Flag, value: Any) -> Any:
    """Checks a value and converts it to the field's type. Text is parsed as a flag's would be."""
    if not flag.has_effect and not flag.choices:
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and flag.parse is not bool:
        try:
            value = flag.parse(value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise OptionError(f"{name}: {error}.") from error
    if wanted := _unmet_rule(flag, value):
        raise OptionError(f"{name} must be {wanted}, not {brief(value)}.")
    return value


def _unmet_rule(flag: _Flag, value: object) -> str | None:
    if flag.limits and (type(value) is not int or not flag.limits[0] <= value <= flag.limits[1]):
        return "a whole number from {} to {}".format(*flag.limits)
    if flag.choices and value not in flag.choices:
        return f"{', '.join(flag.choices[:-1])} or {flag.choices[-1]}"
    kind = dict if flag.parse is parse_json_object else flag.parse
    if isinstance(kind, type) and kind in (bool, str, dict) and not isinstance(value, kind):
        return f"a {kind.__name__}"
    return None
