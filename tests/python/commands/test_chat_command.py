import contextlib
import http.server
import io
import json
import os
import pty
import select
import socket
import subprocess
import sys
import threading

import pytest
from support import ADAPTERS, GRAFT, LLAMA, PATIENCE_SECONDS, run_graft

from graft.commands.chat.client import ChatClient, ServerError
from graft.commands.chat.session import ChatSession
from graft.commands.screen import printable

GREEDY = {"temperature": 0, "max_tokens": 6}
FLAGS = ["--temperature", "0", "--max-tokens", "6"]


def reply(server, model, *texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    messages = [{"role": "system", "content": system}] * bool(system) + turns
    answer = server.post("chat/completions", model=model, messages=messages, **GREEDY)
    return answer["choices"][0]["message"]["content"]


def converse(url, typed, monkeypatch, key=None):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    return ChatSession(ChatClient(url, key), None, None, GREEDY).run()


@contextlib.contextmanager
def scripted_server(*events):
    """Answers every message with `events`, if the key is right."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "m\x1b[2J"}]}))

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer("".join(f"data: {event}\n\n" for event in events))

        def answer(self, text):
            self.send_response_only(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            self.wfile.write(text.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


def delta(**fields):
    return json.dumps({"choices": [{"delta": fields}]}, ensure_ascii=False)


def test_a_conversation_keeps_its_history_across_adapters(server, monkeypatch, capsys):
    typed = [
        "Hi",
        "/adapter llama-r8",
        "/retry",
        "/adapter llama-r9",
        "a " * 2000,
        "",
        "two\\",
        "lines",
        "/adapter",
        "/reset",
        "/system Be brief.",
        "//root",
        "/quit",
        "never sent",
    ]
    status = converse(str(server.http.base_url), "\n".join(typed), monkeypatch)
    retried = reply(server, "llama-r8", "Hi")
    answers = [
        reply(server, "base", "Hi"),
        retried,
        reply(server, "llama-r8", "Hi", retried, "two\nlines"),
        reply(server, "base", "/root", system="Be brief."),
    ]
    output = capsys.readouterr()
    assert len(set(answers)) == 4
    assert output.out == "".join(f"{printable(answer, is_prose=True)}\n" for answer in answers)
    assert "no model or adapter 'llama-r9'. Try 'llama-r8'" in output.err
    assert "maximum context length" in output.err
    assert status == 1


def test_nothing_that_a_server_sends_can_drive_the_terminal(monkeypatch, capsys):
    events = [
        delta(reasoning="\x1b]52;c;x\x07"),
        delta(content="a\r\x08\x9b\u202e\u2028é\tb\n"),
        json.dumps({"error": {"message": "\x1bc"}}),
    ]
    with scripted_server(*events) as url:
        converse(url, "Hi\n/adapters", monkeypatch, "key")
    output = capsys.readouterr()
    assert output.out == "a\\x08\\x9b\\u202e\u2028é\tb\n\n* m\\x1b[2J\n"
    assert output.err == "\\x1b]52;c;x\\x07\nerror: \\x1bc\n"


@pytest.mark.parametrize(
    ("key", "events", "words"),
    [("wrong", [], "--api-key"), ("key", [], "broke off"), ("key", ["<html>"], "does not answer")],
)
def test_a_server_that_fails_is_explained(key, events, words):
    with scripted_server(*events) as url, pytest.raises(ServerError, match=words):
        ChatSession(ChatClient(url, key), None, None, {}).say("Hi")


def test_no_server_and_flags_without_a_model_are_explained():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        assert "Start `graft serve`" in run_graft("chat", "--url", url).stderr
        assert "--dtype cannot change" in run_graft("chat", "--url", url, "--dtype", "half").stderr


def test_one_quick_answer_from_a_server(server):
    url = f"{server.http.base_url}/v1"
    result = run_graft("chat", "--url", url, "--model-name", "llama-qv", "-q", "Hi", *FLAGS)
    assert result.stdout == printable(reply(server, "llama-qv", "Hi"), is_prose=True) + "\n"


def test_in_a_terminal_with_its_own_model_ctrl_c_and_ctrl_d_work(server):
    keyboard, terminal = pty.openpty()
    command = [*GRAFT, "chat", LLAMA, *FLAGS, "--lora-modules", f"r8={ADAPTERS / 'llama-r8'}"]

    def read_until(text):
        screen = b""
        while text.encode() not in screen:
            assert select.select([keyboard], [], [], PATIENCE_SECONDS)[0], screen
            screen += os.read(keyboard, 4096)
        return screen.decode().replace("\r", "")

    # setsid makes it the controlling terminal, which turns Ctrl-C into a signal.
    with subprocess.Popen(
        ["setsid", "--ctty", *command], stdin=terminal, stdout=terminal, stderr=terminal
    ) as process:
        try:
            read_until("llama> ")
            os.write(keyboard, b"half a thought")
            read_until("thought")
            # Python's readline misses a signal that comes between an echo and its next wait.
            for _ in range(PATIENCE_SECONDS):
                os.write(keyboard, b"\x03")
                if select.select([keyboard], [], [], 1)[0]:
                    break
            read_until("llama> ")
            os.write(keyboard, b"/adapter r8\n")
            read_until("r8> ")
            os.write(keyboard, b"Hi\n")
            assert printable(reply(server, "llama-r8", "Hi"), is_prose=True) in read_until("r8> ")
            os.write(keyboard, b"\x04")
            assert process.wait(PATIENCE_SECONDS) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
