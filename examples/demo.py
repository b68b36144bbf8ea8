"""Serves a small model, quantized at load, with two adapters, and asks all three at once.

On a terminal it then offers to keep the server up, for the page that compares them.
"""

import contextlib
import http.client
import json
import os
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import constants, model_info

from graft import GraftError, HubError
from graft.checkpoint.hub import Hub
from graft.commands.bench.servers import Graft, Server, Setup, serve

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {name: ROOT / "examples/adapters" / name for name in ("pirate", "json")}
FIXTURE_MODEL = ROOT / "tests/fixtures/models/llama"
FIXTURE_ADAPTERS = {
    name: ROOT / "tests/fixtures/adapters" / name for name in ("llama-r8", "llama-qv")
}
QUESTION = "Why is the sky blue?"
HUB_PATIENCE_SECONDS = 8


def hub_answers() -> bool:
    """Asks on a thread, because a name lookup that hangs obeys no timeout."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(Exception):
            model_info(MODEL)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE_SECONDS)
    return answered.is_set()


def fetch_model() -> Path | None:
    """The model's folder, downloaded now or on an earlier run."""
    if not hub_answers():
        constants.HF_HUB_OFFLINE = True
    try:
        Hub().tokenizer(MODEL)
        return Hub().model(MODEL)
    except HubError as error:
        cause = "the hub cannot be reached" if constants.HF_HUB_OFFLINE else error
        print(f"Cannot download {MODEL}: {cause}.")
        return None


@contextlib.contextmanager
def serving(model: Path, adapters: dict[str, Path]) -> Iterator[Server]:
    """Runs `graft serve` on loopback."""
    modules = [f"{name}={os.path.relpath(path)}" for name, path in adapters.items()]
    flags = ["--quantization", "int8", "--enable-lora", "--lora-modules", *modules]
    shown = os.path.relpath(model) if model == FIXTURE_MODEL else MODEL
    print("\n$ graft serve", shown, *flags, flush=True)
    try:
        with serve(Graft(model, flags), Setup()) as server:
            yield server
    except GraftError as error:
        sys.exit(f"The server failed: {error}")


def chat(port: int, name: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": QUESTION}]
    body = json.dumps({"model": name, "messages": messages, "temperature": 0, "max_tokens": 64})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as server:
        server.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        reply: dict[str, Any] = json.load(server.getresponse())
    if "error" in reply:
        sys.exit(f"The request for {name} failed: {reply['error']['message']}")
    return reply


def show(name: str, choice: dict[str, Any]) -> None:
    text = choice["message"]["content"] + (" ..." if choice["finish_reason"] == "length" else "")
    printable = "".join(character if character.isprintable() else " " for character in text)
    print(textwrap.fill(printable, 96, initial_indent=f"{name:<10}", subsequent_indent=" " * 10))
    print()


def offer_page(server: Server) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return
    try:
        answer = input("\nKeep the server up, to try your own prompts in a browser? [Y/n] ")
    except EOFError:
        return
    if answer.strip().lower() in ("", "y", "yes"):
        with contextlib.suppress(KeyboardInterrupt):
            print(f"Open {server.url}/ for the page, or {server.url}/docs. Ctrl-C ends the server.")
            server.process.wait()


def main() -> None:
    sys.stdout.reconfigure(errors="replace", line_buffering=True)
    print(f"Fetching {MODEL} (270 MB, once).")
    model, adapters = fetch_model(), ADAPTERS
    if model is None:
        print("Using a test fixture instead. Its weights are random, so its answers are noise.")
        model, adapters = FIXTURE_MODEL, FIXTURE_ADAPTERS
    names = ["base", *adapters]
    with serving(model, adapters) as server, ThreadPoolExecutor(len(names)) as pool:
        print(f"\nAsking the base model and both adapters at once: {QUESTION}\n")
        start = time.perf_counter()
        replies = list(pool.map(lambda name: chat(server.port, name), names))
        seconds = time.perf_counter() - start
        for name, reply in zip(names, replies, strict=True):
            show(name, reply["choices"][0])
        num_tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
        print(f"{num_tokens} tokens in {seconds:.2f} s, from one batch on one copy of the weights.")
        offer_page(server)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
