import codecs
import html.parser
import http.server
import json
import logging
import math
import threading
import weakref

import numpy as np
import pytest
from support import ADAPTERS, FIXTURES, LLAMA, MODELS, reference_cases, run_graft

from graft import GraftError, OptionError
from graft.commands.compare import checkpoint, command
from graft.commands.compare.labels import true_labels
from graft.commands.compare.prompts import Example, read_examples
from graft.commands.compare.statistics import auroc, log_odds
from graft.commands.divergence import kl_divergence
from graft.commands.main import parse_args

R8 = ADAPTERS / "llama-r8"
HOSTILE = "</div><script>alert(1)</script>\x1b[2J"
# For each prompt: its true label, and the probability of " yes" under the models a and b.
TABLE = {
    "p1": (True, 0.9, 0.8),
    "p2": (True, 0.7, 0.7),
    HOSTILE: (True, 0.6, 0.1),
    "p4": (False, 0.3, 0.4),
    "p5": (False, 0.2, 0.2),
}
LABELS = ["--labels", " no", " yes"]


class StrictHandler(http.server.BaseHTTPRequestHandler):
    """Answers from TABLE, wants a key, and like OpenAI refuses a field that it does not know."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "a"}, {"id": "b"}, {"id": "mute"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "return_tokens_as_token_ids" in body:
            return self.reply(400, {"error": {"message": "Unrecognized request argument"}})
        if body["model"] == "mute":
            return self.reply(200, {"choices": [{"logprobs": None}]})
        yes = TABLE[body["prompt"]][1 + (body["model"] == "b")]
        top = {" no": math.log(1 - yes), " yes": math.log(yes)}
        count = min(body["max_tokens"], 3)
        logprobs = {"tokens": [" yes"] * count, "top_logprobs": [top] * count}
        return self.reply(200, {"choices": [{"logprobs": logprobs}]})

    def reply(self, status, value):
        self.send_response(status if self.headers["Authorization"] == "Bearer key" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stub_url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StrictHandler) as stub:
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{stub.server_port}"
        stub.shutdown()


@pytest.fixture
def screen(tmp_path, capsys, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "graft")  # which puts the level back afterwards
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setattr("graft.commands.compare.statistics._NUM_RESAMPLES", 100)

    def run(records, *words):
        file = tmp_path / "prompts.jsonl"
        file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        words = ["compare", "--prompts", file, "--num-threads", 1, *words]
        return command.run(parse_args(list(map(str, words)))), capsys.readouterr().out

    return run


@pytest.fixture
def compare(screen):
    return lambda *arguments: json.loads(screen(*arguments, "--json")[1])


@pytest.fixture
def table(stub_url):
    records = [{"prompt": prompt, "label": row[0]} for prompt, row in TABLE.items()]
    return records, stub_url, f"{stub_url}/v1/", "--model-b", "b", *LABELS


def test_the_figures_are_those_worked_out_by_hand(compare, table):
    result = compare(*table)
    kls = [
        p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q)) for _, p, q in TABLE.values()
    ]
    assert [prompt["kl"] for prompt in result["prompts"]] == pytest.approx(kls, abs=1e-9)
    assert result["kl"]["value"] == pytest.approx(np.mean(kls))
    assert result["kl"]["low"] < result["kl"]["value"] < result["kl"]["high"]
    assert (result["top1_agreement"]["value"], result["num_flips"]) == (0.8, 1)
    figures = [[each["value"] for each in result[name].values()] for name in ("auroc", "accuracy")]
    assert figures == [pytest.approx([1, 4 / 6, -2 / 6]), pytest.approx([1, 0.8, -0.2])]
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("flag", "met", "missed"),
    [
        ("--max-kl", 0.17, 0.15),
        ("--min-top1", 0.8, 0.81),
        ("--max-flips", 0.2, 0.19),
        ("--max-auroc-drop", 0.34, 0.33),
    ],
)
def test_a_gate_decides_the_exit_status(screen, table, flag, met, missed):
    for limit, verdict in ((met, (0, "PASS")), (missed, (1, "FAIL"))):
        status, text = screen(*table, flag, limit)
        assert (status, text[:4]) == verdict


def test_a_gate_on_labels_that_get_no_probability_fails(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a b\n")
    flags = ["--prompts", prompts, "--labels", "~", "|", "--max-flips", 1, "--max-tokens", 1]
    done = run_graft("compare", LLAMA, LLAMA, *flags, "--json")
    result = json.loads(done.stdout)
    assert (result["num_flips"], done.returncode) == (0, 1)
    assert result["label_share"] < 0.01


def test_the_page_stands_alone_and_prompts_stay_text(screen, table, tmp_path):
    _, text = screen(*table, "--html", tmp_path / "report.html")
    assert "\x1b" not in text
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "src", "href"} & set(tags)
    assert (tags.count("svg"), tags.count("circle"), texts.count(HOSTILE)) == (3, len(TABLE), 2)


def test_replies_are_those_of_transformers_and_count_until_they_part(compare, llm):
    case = next(case for case in reference_cases("llama") if case["adapter"] == R8.name)
    flags = ["--adapter-a", R8, "--flags-a", "--dtype float32", "--max-tokens", 8]
    result = compare([{"prompt_token_ids": case["prompt"]}], LLAMA, LLAMA, *flags)
    (prompt,) = result["prompts"]
    assert prompt["a"]["text"] == llm.get_tokenizer().decode(case["greedy"])
    assert prompt["num_positions"] == prompt["num_agreeing"] + 1 < 8
    assert prompt["kl"] > 0.1


def test_a_server_equals_the_checkpoint_that_it_serves(compare, server):
    url = str(server.http.base_url)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}
    records = ["The quick brown fox", chat, {"prompt": [5, 6, 7]}]
    same = compare(records, url, LLAMA, "--adapter", R8, "--max-tokens", 6)
    assert same["kl"]["value"] < 1e-9
    assert (same["num_positions"], same["num_same_replies"]) == (18, 3)
    assert compare(records, url, url, "--model-b", R8.name)["kl"]["value"] > 0.1


def test_one_model_is_loaded_at_a_time(compare, monkeypatch):
    loaded, load_model = [], checkpoint.load_model

    def load(args):
        assert not any(reference() for reference in loaded)
        model = load_model(args)
        loaded.append(weakref.ref(model.adapters))
        return model

    monkeypatch.setattr(checkpoint, "load_model", load)
    flags = ["--adapter", R8, "--lora-base-model", LLAMA, "--labels", "a", "b"]
    result = compare(["Hello"], LLAMA, MODELS / "llama-awq", *flags)
    assert len(loaded) == 2
    assert "rebased" in result["b"]
    assert any("Check --labels" in note for note in result["notes"])


def test_a_score_head_brings_its_own_labels(compare):
    records = [{"text": f"text {index}", "label": index % 2} for index in range(6)]
    result = compare(
        records, LLAMA, MODELS / "llama-gptq", "--adapter", FIXTURES / "peft/classifier"
    )
    assert len(result["labels"]) > 1
    assert result["listed_probability"] == pytest.approx(1)
    assert result["kl"]["value"] > 0
    assert result["auroc"] is not None


def test_unequal_prompts_are_pointed_out(compare):
    flags = ["--chat", "--flags-b", "--chat-template '{{ messages[0].content }}'"]
    result = compare(["Hello"], LLAMA, LLAMA, *flags, "--max-tokens", 1)
    assert "read 1 prompt differently" in result["notes"][0]


def test_a_reply_counts_only_while_it_is_greedy(compare, stub_url):
    result = compare(["p1", "p5"], stub_url, stub_url)  # which always says yes
    assert [prompt["num_positions"] for prompt in result["prompts"]] == [3, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", "wrong"], "answered 401.*--api-key"),
        (["--model-b", "c"], r"serves \['a', 'b', 'mute'\], but not 'c'"),
        (["--model-b", "mute"], "line 1: .* gave no top logprobs"),
        (["--labels", "a", "two words"], "is not one token of this model"),
        (["--labels", "a"], "two or more"),
        (["--max-flips", "0.1"], "nothing to measure"),
        (["--max-flips", "5"], "from 0 to 1"),
        (["--flags-a", "--max-model-len 2"], "line 1: .*maximum context length"),
        (["--flags-b", "--dtype float32"], "are for checkpoints"),
        (["--html", "no/such/folder/x.html"], "does not exist"),
    ],
)
def test_errors_name_their_cause(screen, stub_url, flags, message):
    with pytest.raises(GraftError, match=message):
        screen(["p1"], LLAMA, stub_url, "--max-tokens", 1, *flags)


def test_kl_is_exact_for_whole_vocabularies_and_never_too_high():
    generator = np.random.default_rng(0)
    for _ in range(200):
        logits = 3 * generator.normal(size=50)
        p, q = logits, logits + generator.choice([0.1, 1, 5]) * generator.normal(size=50)
        p, q = p - np.logaddexp.reduce(p), q - np.logaddexp.reduce(q)
        exact = np.sum(np.exp(p) * (p - q))

        def with_top(k, sides=(p, q)):
            return kl_divergence(*({i: s[i] for i in np.argsort(-s)[:k]} for s in sides))

        assert with_top(50) == pytest.approx(exact, abs=1e-5)
        assert max(map(with_top, (1, 3, 10))) <= exact + 1e-5


def test_lists_with_no_token_in_common_are_far_apart():
    p, q = ({f"{side}{i}": math.log(x) for i, x in enumerate([0.98, 0.01])} for side in "pq")
    assert kl_divergence(p, q) > 4


def test_auroc_is_the_share_of_pairs_in_the_right_order():
    generator = np.random.default_rng(0)
    scores, truths = log_odds(generator.integers(-3, 0, (40, 3)) * 1.0), np.arange(40) % 3
    pairs = [s[truths == k, None] - s[truths != k] for k, s in enumerate(scores.T)]
    assert auroc(scores, truths) == pytest.approx(
        np.mean([np.sign(d).mean() / 2 + 0.5 for d in pairs])
    )


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", "é 1\n[x]\u2028 2".encode()),
        ("p.txt", codecs.BOM_UTF8 + "\r\né 1\r\n  \r\n[x]\u2028 2\r\n".encode()),
        ("p.txt", "é 1\r[x]\u2028 2\r".encode("utf-16")),
        ("p.txt", '{"text": "é 1"}\n\n{"text": "[x]\u2028 2"}'.encode()),
        ("p.JSONL", '"é 1"\r\n\ufeff{"body": {"prompt": "[x]\\u2028 2"}}\r\n'.encode()),
        ("p.json", json.dumps([{"prompt": "é 1"}, "[x]\u2028 2"], indent=2).encode()),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [e.prompt for e in read_examples(str(tmp_path / name))] == ["é 1", "[x]\u2028 2"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": }', "line 3: is not valid JSON"),
        ("p.jsonl", b'{"question": "a"}', r"line 1: has no .*\['question'\].*--prompt-field"),
        ("p.jsonl", b'{"prompt": 3}', "line 1: the prompt is 3"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", b"caf\xe9", "Save it as UTF-8"),
        ("p.csv", b"prompt,label\na,1", "Save it as JSONL"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(OptionError, match=message):
        read_examples(str(tmp_path / name))


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ([" true", " false"], [True, "False", " true"], [0, 1, 0]),
        ([" no", " yes"], [True, 0, 1.0, "0"], [1, 0, 1, 0]),
        (["1", "2", "3"], [1, 3], [0, 2]),
        (["1", "2", "3"], [0, 1], [0, 1]),
        ([" no", " yes"], ["yes", "maybe"], "2: the true label is 'maybe'"),
        ([" None", " yes"], ["yes", None], "2: the true label is missing"),
        (["None", "yes"], ["yes", None], "2: the true label is missing"),
    ],
)
def test_true_labels_go_by_name_or_else_by_place(names, labels, expected):
    examples = [Example(n, str(n), "x", label=label) for n, label in enumerate(labels, 1)]
    if isinstance(expected, list):
        assert true_labels(examples, names).tolist() == expected
    else:
        with pytest.raises(OptionError, match=expected):
            true_labels(examples, names)
