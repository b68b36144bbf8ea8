"""Compiles constraints on a thread pool, with an LRU cache for each tokenizer."""

import hashlib
import json
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from graft.structured import gbnf, lark, tags, trial
from graft.structured.params import Constraint
from graft.structured.vocabulary import build_vocabulary
from graft.text.tokenizer import Tokenizer

# Resolves to a matcher in its initial state (copy it, never advance it), or to an error message.
Compiled = Future[LLMatcher | str]

_NUM_KEPT = 32
# A trial in a subprocess costs far more than recompiling, so this many grammars that passed one are
# remembered, by digest.
_NUM_PASSED = 4096
_MAX_CAUSE_LENGTH = 300
_SHORT_CHOICE_LENGTH = 8192

_threads = ThreadPoolExecutor(4, "graft-grammar")
_compilers = weakref.WeakKeyDictionary[Tokenizer, dict[int, "_Compiler"]]()
_lock = threading.Lock()


def compile_constraint(
    constraint: Constraint, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]
) -> Compiled:
    """Does not block. Adapters that share a tokenizer may differ in `vocab_size`."""
    with _lock:
        by_size = _compilers.setdefault(tokenizer, {})
        compiler = by_size.setdefault(vocab_size, _Compiler(vocab_size, eos_token_ids))
        return compiler.compile(constraint, tokenizer)


def brief_cause(message: str) -> str:
    """Shortens an llguidance error, which may quote a long grammar."""
    lines = message.strip().splitlines() or [""]
    reasons = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join([lines[0][:_MAX_CAUSE_LENGTH], *reasons[:1]]).rstrip(".")


class _Compiler:
    def __init__(self, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()
        self._kept = OrderedDict[Constraint, Compiled]()
        self._passed = deque[bytes](maxlen=_NUM_PASSED)

    def compile(self, constraint: Constraint, tokenizer: Tokenizer) -> Compiled:
        found = self._kept.pop(constraint, None)
        if found is None or (found.done() and found.exception()):
            found = _threads.submit(self._compile, constraint, tokenizer)
        self._kept[constraint] = found
        if len(self._kept) > _NUM_KEPT:
            self._kept.popitem(last=False)
        return found

    def _compile(self, constraint: Constraint, tokenizer: Tokenizer) -> LLMatcher | str:
        try:
            text, is_gbnf = _grammar_text(constraint, tokenizer)
            # Short choice lists skip the trial: they are safe, and often differ between requests.
            if constraint.kind != "choice" or len(text) > _SHORT_CHOICE_LENGTH:
                text = self._tried(text, is_gbnf, tokenizer)
        except json.JSONDecodeError as error:
            return f"it is not valid JSON: {error}"
        except (ValueError, RecursionError) as error:
            return brief_cause(str(error))
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = build_vocabulary(
                    tokenizer, self._vocab_size, self._eos_token_ids
                )
        grammar = LLMatcher.grammar_from_lark(text)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # fails if nothing at all can match
        # A warning means that part of the grammar would be ignored, so treat it as an error.
        causes = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        return brief_cause(causes[0]) if causes else matcher

    def _tried(self, text: str, is_gbnf: bool, tokenizer: Tokenizer) -> str:
        digest = hashlib.sha256(json.dumps([text, is_gbnf]).encode()).digest()
        if digest in self._passed:
            return str(gbnf_to_lark(text)) if is_gbnf else text
        text = trial.compile_in_subprocess(
            text, is_gbnf, self._vocab_size, tokenizer.special_ids_by_text
        )
        self._passed.append(digest)
        return text


def _grammar_text(constraint: Constraint, tokenizer: Tokenizer) -> tuple[str, bool]:
    """The text, and whether it is GBNF. Otherwise it is Lark."""
    kind = constraint.kind
    if kind == "regex":
        return f"start: {lark.regex(constraint.text)}", False
    text = constraint.text.removeprefix("\ufeff")  # it may have been read from a file
    if kind == "grammar":
        return (gbnf.normalized(text), True) if gbnf.is_gbnf(text) else (text, False)
    value = json.loads(text)
    if kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, value))}", False
    if kind == "structural_tag":
        return tags.to_lark(value, constraint, tokenizer.special_ids_by_text), False
    schema = {"type": "object"} if kind == "json_object" else value
    return f"start: {lark.json_value(schema, constraint)}", False
