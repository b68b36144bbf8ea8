"""Runs the `sh` and `python` blocks of Markdown pages in order, from the current folder."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from markdown_it import MarkdownIt

HEALTH = "http://127.0.0.1:8000/health"
BASH = ["bash", "-euo", "pipefail", "-c"]


def is_serving() -> bool:
    try:
        return httpx.get(HEALTH, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def serving(command: str) -> Iterator[None]:
    with subprocess.Popen([*BASH, command], start_new_session=True) as server:
        try:
            while not is_serving():
                if server.poll() is not None:
                    sys.exit(f"The server ended with status {server.returncode}.")
                time.sleep(0.2)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def run_page(page: Path) -> None:
    """A block that starts a server stays running until the end of the page."""
    with contextlib.ExitStack() as servers:
        for block in MarkdownIt().parse(page.read_text()):
            if block.type != "fence" or block.info not in ("sh", "python"):
                continue
            print(f"-- {page}:\n{block.content}", flush=True)
            if block.info == "python":
                subprocess.run([sys.executable, "-c", block.content], check=True)
            elif block.content.startswith("graft serve"):
                servers.enter_context(serving(block.content))
            else:  # CI runs `./run test` as a stage of its own
                command = re.sub(r"(?m)^\./run test\b", ":", block.content)
                subprocess.run([*BASH, command], stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run_page(Path(name))
