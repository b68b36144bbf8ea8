import http.server
import json
import random
import re
import resource
import signal
import subprocess
import threading

import httpx
import pytest
from support import (
    ADAPTERS,
    GRAFT,
    LLAMA,
    PATIENCE_SECONDS,
    run_graft,
    wait_until,
    write_files,
)

from graft import OptionError
from graft.commands.main import parse_args
from graft.commands.run_batch import command as run_batch
from graft.commands.run_batch.files import Output
from graft.commands.run_batch.journal import CPU, Journal
from graft.commands.run_batch.requests import read_lines

MODEL = ["--model", str(LLAMA), "--lora-modules", f"llama-r8={ADAPTERS / 'llama-r8'}"]
CHAT = {"messages": [{"role": "user", "content": "Zürich\u2028?"}], "max_tokens": 5, "seed": 1}


def line(custom_id, url="/v1/chat/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def results(text):
    return [json.loads(one) for one in text.splitlines()]


def choices(result):
    return result["response"]["body"]["choices"]


def test_responses_and_messages_are_answered(server, tmp_path):
    bodies = {
        "/v1/responses": {"input": CHAT["messages"], "max_output_tokens": 5, "seed": 1},
        "/v1/messages": CHAT,
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(line(url, url, **body) for url, body in bodies.items()), "utf-8")
    done = run_graft("run-batch", "-i", source, "-o", target, *MODEL)
    assert done.returncode == 0, done.stderr
    response, message = (one["response"]["body"] for one in results(target.read_text()))
    expected = server.post("chat/completions", **CHAT)["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected


def test_replies_are_the_servers_in_order_and_a_bad_line_costs_only_itself(server, tmp_path):
    bad = {
        '{"custom_id": "cut': (None, 400, "Line 3: It is not valid JSON"),
        "[1]": (None, 400, "must be a JSON object"),
        "[" * 100_000: (None, 400, "not valid JSON"),
        line("latin").replace("latin", "\udce9"): (None, 400, "not UTF-8"),
        line(None, **CHAT): (None, 400, "custom_id must be a string"),
        line("route", "/v1/unload_lora_adapter"): ("route", 400, "url must be one of"),
        line("stream", **CHAT, stream=True): ("stream", 400, "cannot stream"),
        line("model", **CHAT, model="absent"): ("model", 404, "does not exist"),
        line("field", **CHAT, temperature=-1): ("field", 400, "temperature"),
    }
    good = [line("base", **CHAT), line("lora", **CHAT, model="llama-r8"), line("base", **CHAT)]
    source, target = tmp_path / "in.jsonl", tmp_path / "new/out.jsonl"
    source.write_text("\n".join([good[0], "", *bad, *good[1:]]), "utf-8", "surrogateescape")
    run = run_graft("run-batch", "-i", source, "-o", target, *MODEL)
    assert run.returncode == 0, run.stderr
    assert "3 lines were answered, and 9 failed" in run.stderr
    assert list(target.parent.iterdir()) == [target]

    base, *failed, lora, repeated = results(target.read_text())
    assert choices(base) == choices(repeated) == server.post("chat/completions", **CHAT)["choices"]
    assert choices(lora) == server.post("chat/completions", **CHAT, model="llama-r8")["choices"]
    assert (lora["custom_id"], lora["error"]) == ("lora", None)
    for result, (custom_id, status, words) in zip(failed, bad.values(), strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
        assert words in result["error"]["error"]["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_run_that_is_ended_resumes_with_nothing_lost_or_doubled(number, server, tmp_path):
    source, target, journal = (tmp_path / name for name in ("in", "out", "out.partial"))
    short = [line(str(i), "/v1/completions", prompt="a", seed=i, max_tokens=2) for i in range(9)]
    endless = line("long", "/v1/completions", prompt="a", n=500, max_tokens=999, ignore_eos=True)
    source.write_text("\n".join([*short[:6], endless]))
    words = ["run-batch", "-i", source, "-o", target, *MODEL]
    with subprocess.Popen([*GRAFT, *words, "--max-num-seqs", "1"]) as process:
        wait_until(lambda: journal.exists() and journal.read_text().count("\n") == 7)
        process.send_signal(number)
        assert process.wait(PATIENCE_SECONDS) in (128 + number, -signal.SIGKILL)
    assert not target.exists()
    kept = [json.loads(one.partition(" ")[2]) for one in journal.read_text().splitlines()[1:]]

    source.write_text("\n".join(reversed(short)))
    assert "6 of 9 lines are done" in run_graft(*words).stderr
    finished = results(target.read_text())[::-1]
    assert finished[:6] == sorted(kept, key=lambda result: result["custom_id"])
    wanted = [[server.complete(prompt="a", seed=i, max_tokens=2)] for i in range(9)]
    assert list(map(choices, finished)) == wanted
    assert not journal.exists()


def test_a_journal_knows_the_device_of_its_first_result(tmp_path):
    path, settings = tmp_path / "journal", {"model": "m"}
    for first, second in [(CPU, "H100"), ("H100", CPU)]:
        with Journal(path, settings) as journal:
            assert journal.record_device(first) == first
            journal.add("a", {})
        with Journal(path, settings) as journal:
            assert (journal.record_device(second), "a" in journal) == (first, True)
            journal.clear()


def test_a_journal_cut_anywhere_keeps_exactly_its_whole_results(tmp_path):
    path, settings = tmp_path / "journal", {"model": "m"}
    with Journal(path, settings) as journal:
        for key in "ab":
            journal.add(key, {key: "é\n"})
    data = path.read_bytes()
    for length in range(len(data) + 1):
        path.write_bytes(data[:length])
        with Journal(path, settings) as journal:
            kept = [key for key in "ab" if key in journal]
            assert len(kept) == max(0, data[:length].count(b"\n") - 1)
            journal.add("c", {"c": "é\n"})
        with Journal(path, settings) as journal:
            found = list(map(json.loads, journal.results([*kept, "c"])))
            assert found == [{key: "é\n"} for key in [*kept, "c"]]


def test_results_and_other_files_are_never_overwritten(tmp_path):
    path = tmp_path / "journal"
    with Journal(path, {"model": "m"}) as journal:
        journal.add("a", {})
        with pytest.raises(OptionError, match="another run"):
            Journal(path, {"model": "m"})
    with pytest.raises(OptionError, match="another dtype"):
        Journal(path, {"model": "m", "dtype": "float32"})
    assert path.read_text().endswith("a {}\n")
    path.write_text("notes")
    with pytest.raises(OptionError, match="in the way"):
        Journal(path, {})
    with pytest.raises(OptionError, match="is the input file"):
        Output(str(path), str(tmp_path / "x/../journal"), None)


def test_an_empty_input_leaves_the_earlier_output(tmp_path):
    write_files(tmp_path, {"in": "\n", "out": "earlier"})
    args = parse_args(["run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", *MODEL])
    with pytest.raises(OptionError, match="holds no request"):
        run_batch.run(args)
    assert (tmp_path / "out").read_text() == "earlier"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_people_save_them(encoding):
    lines = [line(str(i), **CHAT) for i in range(5)]
    requests, rng = list(map(json.loads, lines)), random.Random(1)
    ends = ["\n", "\r\n", "\r", " \n\n", "\n\ufeff"]
    texts = ["".join(one + rng.choice(ends) for one in lines) for _ in range(10)]
    for text in [*texts, json.dumps(requests, indent=2)]:
        assert [one.fields() for one in read_lines(text.encode(encoding))] == requests


def test_urls_are_read_and_written_and_a_failed_upload_loses_nothing():
    uploads, metrics = [], []

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(line("a", **CHAT).encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            if len(uploads) == 1:
                metrics.append(httpx.get(metrics_url, trust_env=False).text)
            self.send_response_only(403 if len(uploads) == 1 else 201)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        url = f"http://127.0.0.1:{store.server_port}"
        words = ["run-batch", "-i", f"{url}/in", "-o", f"{url}/out?secret", *MODEL]
        listen = ["--enable-metrics", "--url", "127.0.0.1", "--port", "0"]
        with subprocess.Popen(
            [*GRAFT, *words, *listen], stderr=subprocess.PIPE, text=True
        ) as first:
            store.handle_request()
            metrics_url = next(m[0] for one in first.stderr if (m := re.search(r"http\S+cs$", one)))
            threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
            assert f"Cannot write {url}/out: status 403" in first.stderr.read()
        assert run_graft(*words).returncode == 0
        store.shutdown()
    assert "vllm:generation_tokens_total" in metrics[0]
    assert uploads[0] == uploads[1]
    assert [result["custom_id"] for result in results(uploads[1].decode())] == ["a"]


def test_after_a_full_disk_the_run_resumes_and_draws_other_samples(tmp_path):
    body = {"prompt": "a", "max_tokens": 12, "ignore_eos": True, "temperature": 2}
    (tmp_path / "in").write_text("\n".join(line(i, "/v1/completions", **body) for i in range(30)))
    words = ["run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--model", LLAMA]
    stopped = subprocess.run(
        [*GRAFT, *words],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    assert "results so far are kept" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert "Resuming" in run_graft(*words).stderr
    assert len({choices(one)[0]["text"] for one in results((tmp_path / "out").read_text())}) == 30


def test_piped_inputs_have_journals_of_their_own_unless_one_has_begun(tmp_path):
    def journal_path(data):
        output = Output("/dev/stdout", "/dev/stdin", str(tmp_path))
        output.add_input_digest(data)
        return output.journal_path

    assert journal_path(b"a") == journal_path(b"a") != journal_path(b"b")
    (begun := Output("/dev/stdout", "/dev/stdin", str(tmp_path)).journal_path).touch()
    assert journal_path(b"a") == begun
