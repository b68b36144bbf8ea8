"""VLLM_CPU_OMP_THREADS_BIND, which names the CPUs that the engine may use."""

import os
import re

from graft.errors import OptionError, brief

_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"


def bind_this_thread() -> None:
    text = os.environ.get(_VARIABLE, "").strip().lower()
    if text in ("", "auto", "all", "nobind"):
        return
    # vLLM puts | between the lists of its ranks. Here one process takes them all.
    spans = [re.fullmatch(r" *(\d{1,5})(?:-(\d{1,5}))? *", part) for part in re.split("[,|]", text)]
    cpus = {cpu for s in spans if s for cpu in range(int(s[1]), int(s[2] or s[1]) + 1)}
    allowed = os.sched_getaffinity(0)
    if not all(spans) or not cpus & allowed:
        raise OptionError(
            f"{_VARIABLE} must be auto or a list such as 0-7,16 of the CPUs that this process may "
            f"use, which begin at {min(allowed)}, not {brief(text)}."
        )
    os.sched_setaffinity(0, cpus & allowed)
