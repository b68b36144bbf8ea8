"""Test-compiles a grammar in a subprocess. This file is also the subprocess's script.

llguidance recurses along chains of rules or references until the stack overflows, and takes minutes
on some schemas. In a thread, the overflow would kill the server and the slow compile could not be
stopped.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

_MAX_SECONDS = 5  # of CPU time, so that load does not change the verdict
_MAX_MEMORY_BYTES = 2**31
# Half of glibc's smallest default thread stack, so a grammar that passes is safe in the server.
_STACK_BYTES = 2**20


def compile_in_subprocess(
    text: str, is_gbnf: bool, vocab_size: int, special_tokens: Mapping[str, int]
) -> str:
    """Returns the grammar as Lark that is safe to compile, though not necessarily valid.

    Raises ValueError if the grammar is too deep, too slow to compile or invalid GBNF.
    """
    trial = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps([text, is_gbnf, vocab_size, special_tokens]).encode(),
        capture_output=True,
        start_new_session=True,  # a terminal's Ctrl-C must not look like a crash
        check=False,
    )
    if trial.returncode > 0:
        raise RuntimeError(f"{__file__} failed: {trial.stderr.decode(errors='replace')}")
    if trial.returncode < 0:
        raise ValueError(
            f"it is too deep, or takes over {_MAX_SECONDS} seconds to compile. Simplify it"
        )
    result: dict[str, str] = json.loads(trial.stdout)
    if "error" in result:
        raise ValueError(result["error"])
    return result["lark"]


class _ByteVocabulary:
    """A vocabulary of bytes and special tokens, which compiles whatever the real one can."""

    bos_token_id = None

    def __init__(self, size: int, special_tokens: Mapping[str, int]) -> None:
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)] + [b"end"]
        self.eos_token_id = size + 256
        self.special_token_ids = [self.eos_token_id]
        self._first_byte = size
        for text, token_id in special_tokens.items():
            if token_id < size:
                self.tokens[token_id] = text.encode()
                self.special_token_ids.append(token_id)

    def __call__(self, data: bytes) -> list[int]:
        return [self._first_byte + byte for byte in data]


def _compile(text: str, is_gbnf: bool, size: int, specials: Mapping[str, int]) -> dict[str, str]:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        lark = gbnf_to_lark(text) if is_gbnf else text
    except Exception as error:  # the converter raises plain Exception
        return {"error": f"the grammar is not valid GBNF: {error}"}
    vocabulary = LLTokenizer(TokenizerWrapper(_ByteVocabulary(size, specials)), slices=[])
    LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()
    return {"lark": lark}


def _main() -> None:
    limits = {
        resource.RLIMIT_CPU: _MAX_SECONDS,
        resource.RLIMIT_DATA: _MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_compile, *json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
