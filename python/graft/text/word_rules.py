"""The regular expressions that cut text into words before byte-level BPE, by model family."""

_CLITICS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_NOT_HAN = r"&&[^\p{Han}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(letters: str, digits: str) -> str:
    return rf"{_CLITICS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str, after_symbols: str, only: str = "") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = _by_letters(r"\p{L}", THREE_DIGITS)
QWEN2 = _by_letters(r"\p{L}", DIGIT)
QWEN3_5 = _by_letters(r"\p{L}\p{M}", DIGIT)  # combining marks stay inside their words
TEKKEN = _by_case("", DIGIT, r"\r\n/")
O200K = _by_case(f"{_CLITICS}?", THREE_DIGITS, r"\r\n/")
KIMI = r"\p{Han}+|" + _by_case(f"{_CLITICS}?", THREE_DIGITS, r"\r\n", _NOT_HAN)

# Each of these expressions cuts the pieces that the one before it left.
DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    DIGIT,
)
