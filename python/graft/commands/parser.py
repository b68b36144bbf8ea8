"""Reads a command line as vLLM does: both spellings, dotted JSON keys and --config."""

import argparse
import contextlib
import difflib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from graft.args.fields import parse_json_object
from graft.errors import OptionError, brief


def add_model_arguments(parser: argparse.ArgumentParser, check: Callable[[str], str] = str) -> None:
    """MODEL or --model, either of which ends up in `args.model`, and --config."""
    parser.add_argument(
        "model_tag", nargs="?", type=check, metavar="MODEL", help="A folder or a hub id."
    )
    parser.add_argument("--model", help="The model, as a flag.")
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of flags. The command line overrides it."
    )


class CommandParser(argparse.ArgumentParser):
    """Rewrites only flags that it has, so a script's arguments pass through as they are."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def parse_command(self, argv: Sequence[str]) -> argparse.Namespace:
        words = self._normalized(argv)
        stored = self._config_words(words)
        args, unknown = self.parse_known_args(words + stored)
        if unknown:
            # Only flags are quoted: a value may be a secret.
            flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            named = " ".join(map(self._with_suggestion, flags))
            self.error(f"not supported: {named or 'a value that follows no flag'}")
        if "model_tag" in args:
            is_stored = any(self._dest(word) == "model" for word in stored)
            if args.model_tag and args.model not in (None, args.model_tag) and not is_stored:
                self.error("the model is named twice, as MODEL and with --model")
            args.model = args.model_tag or args.model
            if not args.model:
                self.error("name a model, before any flag that takes a list")
        return args

    def _with_suggestion(self, flag: str, shown: str = "") -> str:
        close = difflib.get_close_matches(
            flag.replace("_", "-"), self._option_string_actions, 1, 0.8
        )
        return (shown or flag) + "".join(f" (did you mean {one}?)" for one in close)

    def _action(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag.replace("_", "-"))

    def _dest(self, word: str) -> str | None:
        action = self._action(word.partition("=")[0])
        return action.dest if action else None

    def _normalized(self, argv: Sequence[str]) -> list[str]:
        """--max_loras is --max-loras, and `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`."""
        words, rest = [], iter(argv)
        dotted: list[tuple[str, list[str], str]] = []
        for word in rest:
            name, equals, value = word.partition("=")
            flag, dot, keys = name.partition(".")
            action = self._action(flag)
            if action is None:
                words.append(word)
            elif not dot:
                words.append(flag.replace("_", "-") + equals + value)
            elif equals or (value := next(rest, "")):
                dotted.append((action.option_strings[0], keys.split("."), value))
            else:
                self.error(f"{name} needs a value")
        for (
            flag,
            path,
            value,
        ) in dotted:  # the last use of a flag wins, so each includes the earlier
            with contextlib.suppress(argparse.ArgumentTypeError):  # which parsing then reports
                fields = parse_json_object(self._value(words, flag) or "{}")
                _assign(fields, path, value)
                words.append(f"{flag}={json.dumps(fields)}")
        return words

    def _value(self, words: list[str], flag: str) -> str | None:
        dest = self._dest(flag)
        for word, following in reversed(list(zip(words, [*words[1:], None], strict=False))):
            if dest and self._dest(word) == dest:
                return word.partition("=")[2] or following
        return None

    def _config_words(self, words: list[str]) -> list[str]:
        """The flags in the file of --config that `words` lacks."""
        path = self._value(words, "--config")
        if path is None:
            return []
        return self._normalized(list(self._flags_of_file(path, set(map(self._dest, words)))))

    def _flags_of_file(self, path: str, given: set[str | None]) -> Iterator[str]:
        for key, value, written in _read_config(path):
            flag = f"--{key}"
            action = self._action(flag.partition(".")[0])
            if action is None or action.dest in ("config", "help"):
                self.error(f"{path}: not supported: {self._with_suggestion(flag, brief(key))}")
            if value in (None, []) or action.dest in given:
                continue
            if action.nargs == 0:
                if not isinstance(value, bool):
                    self.error(f"{path}: {key} must be true or false, not {brief(value)}")
                opposites = [s for s in action.option_strings if s != flag.replace("_", "-")]
                yield from [flag] if value else opposites[:1]
            elif action.nargs == "+" and isinstance(value, list) and isinstance(written, list):
                yield from [flag, *map(_as_word, value, written)]
            elif "." in flag and isinstance(value, bool):
                yield f"{flag}={json.dumps(value)}"
            else:
                yield f"{flag}={_as_word(value, written)}"


def _assign(fields: dict[str, Any], keys: list[str], text: str) -> None:
    """Sets a nested key. If the last key ends in +, appends the comma-separated items to a list."""
    *parents, last = keys
    for key in parents:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    if last.endswith("+"):
        earlier = fields.get(last[:-1])
        items = map(_json_or_text, text.split(","))
        fields[last[:-1]] = [*(earlier if isinstance(earlier, list) else []), *items]
    else:
        fields[last] = _json_or_text(text)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _as_word(value: object, written: object) -> str:
    """A single value is taken as it was written: to YAML `off` is false, and 1.10 is 1.1."""
    return written if isinstance(written, str) else json.dumps(value, default=str)


def _read_config(path: str) -> list[tuple[object, object, object]]:
    """Each key with its value, in YAML's types and with every scalar left as text."""
    import yaml

    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        config, texts = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except OSError as error:
        raise OptionError(f"--config: cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        cause = " ".join(str(getattr(error, "problem", None) or error).split())
        raise OptionError(f"--config: {path} is not valid YAML{where}: {cause}.") from error
    if not isinstance(config, dict | None):
        raise OptionError(f"--config: {path} must hold lines of the form `flag: value`.")
    # A key that was merged in with `<<` has no text of its own.
    return [
        (key, value, texts.get(key, value if isinstance(value, list | dict) else str(value)))
        for key, value in (config or {}).items()
    ]
