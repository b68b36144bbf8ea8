"""Normalizes GBNF, the grammar notation of llama.cpp and vLLM, for llguidance's Lark converter."""

import re

from graft.structured.lark import GrammarError

_RULE_START = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<gap>(?:\s|\#[^\r\n]*)+)
      | (?P<quoted>"(?:\\.|[^"\\])*"? | \[(?:\\.|[^\]\\])*\]?)
      | (?P<name>[^\W\d][\w-]*)(?P<defined>\s*::=)?
      | (?P<other>\{[\d,\s]*\}|.)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(?:x([\da-fA-F]{2})|u([\da-fA-F]{4})|U([\da-fA-F]{8})|([^\w\"]))|\\.|[\t]")


def is_gbnf(text: str) -> bool:
    return _RULE_START.search(text.replace("\r", "\n")) is not None


def normalized(text: str) -> str:
    """Rewrites the layouts, names and escapes that the converter misreads.

    The converter never makes its first rule one lexeme, and separate lexemes are matched greedily.
    So root is moved one level down, where a grammar without recursion becomes one exact regex.
    """
    names: dict[str, str] = {}
    defined = set()

    def rewrite(token: re.Match[str]) -> str:
        if name := token["name"]:
            # Lark tells rules from terminals by case, and reserves `start`.
            new_name = names.setdefault(name, f"r{len(names)}")
            if not token["defined"]:
                return new_name
            defined.add(name)
            return f"\n{new_name} ::="
        if token["quoted"]:
            return _ESCAPE.sub(_unescaped, token["quoted"])
        return " " if token["gap"] else r"(. | [\n])" if token[0] == "." else token[0]

    rules = _TOKEN.sub(rewrite, text)
    if missing := sorted({"root", *names} - defined):
        raise GrammarError(f"the grammar has no rule named {missing[0]!r}")
    return f"root ::= {names['root']}\n{rules}\n"


def _unescaped(escape: re.Match[str]) -> str:
    """Rewrites an escape in a form that is literal both in a string and in a character class."""
    if escape[0] == "\t":
        return r"\t"
    if escape.lastindex is None:
        return escape[0]
    code = ord(escape[4]) if escape[4] else int(escape[escape.lastindex], 16)
    return rf"\x{code:02x}" if code < 0x80 else chr(code)
