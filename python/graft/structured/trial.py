"""Compiles a grammar once in a process of its own. This file is also that process's program.

llguidance recurses along chains of rules or references until the stack overflows, and some schemas
take it minutes. A thread could neither survive the first nor be stopped in the second.
"""

import resource
import subprocess
import sys
import threading

MAX_SECONDS = 5  # of CPU time, so that load does not change the verdict
_MAX_MEMORY_BYTES = 2**31
# Half of the least that glibc gives a thread, so what passes here is safe in the server.
_STACK_BYTES = 2**20


def is_within_limits(grammar: str) -> bool:
    """True also of a grammar that is merely invalid."""
    trial = subprocess.run(
        [sys.executable, __file__],
        input=grammar.encode(),
        capture_output=True,
        start_new_session=True,  # a terminal's Ctrl-C must not look like a crash
        check=False,
    )
    if trial.returncode > 0:
        raise RuntimeError(f"{__file__} failed: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def _try_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    limits = {
        resource.RLIMIT_CPU: MAX_SECONDS,
        resource.RLIMIT_DATA: _MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
    grammar = sys.stdin.buffer.read().decode()

    def compile_grammar() -> None:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_grammar).start()


if __name__ == "__main__":
    _try_standard_input()
