"""check, compare, bench and rebase on embedders, rerankers and classifiers."""

import json
import logging

import numpy as np
import pytest
from retrieval import ADAPTER, EMBEDDER, EXPECTED, FOLDER, QUERY, TEXTS
from safetensors.numpy import load_file, save_file
from stub_hub import StubHub
from support import ADAPTERS, LLAMA, Server, edited_copy, read_json, run_graft

from graft import GraftError
from graft.commands.check import command as check_command
from graft.commands.compare import command as compare_command
from graft.commands.compare.answers import Question
from graft.commands.compare.prompts import Example
from graft.commands.compare.rankings import compare_rankings
from graft.commands.main import parse_args

RERANKER = FOLDER / "reranker"
WEIGHTS, LORA = "model.safetensors", "adapter_model.safetensors"
NAMES = ["bad", "fair", "good"]
RECORDS = [{"text": text} for text in TEXTS if text]
USED = [index for index, text in enumerate(TEXTS) if text]
EXACT = ["--flags-a", "--dtype float32", "--flags-b", "--dtype float32"]


@pytest.fixture(autouse=True)
def quiet(caplog, monkeypatch):
    caplog.set_level(logging.ERROR, "graft")  # which puts the level back afterwards
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("graft.commands.compare.statistics._NUM_RESAMPLES", 100)


def runner(command, capsys):
    """Gives the JSON, with the exit status and the terminal's text added."""

    def run(*words):
        words = [*map(str, words), "--num-threads", "1"]
        command.run(parse_args(words))
        screen = " ".join(capsys.readouterr().out.split())
        status = command.run(parse_args([*words, "--json"]))
        found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        return found | {"status": status, "screen": screen}

    return run


@pytest.fixture
def check(capsys):
    return lambda *words: runner(check_command, capsys)("check", *words)


@pytest.fixture
def compare(capsys, tmp_path):
    def run(records, *words):
        file = tmp_path / "prompts.jsonl"
        file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return runner(compare_command, capsys)("compare", "--prompts", file, *words)

    return run


def with_tensors(source, folder, name, change):
    tensors = load_file(source / name)
    save_file(tensors | change(tensors), edited_copy(source, folder, {}) / name)
    return folder


def classifier(folder, kind="Sequence", bias=None):
    """The reranker with three labels. With a `bias`, that is every input's logits."""
    weight = np.random.default_rng(0).normal(size=(3, 16)) * (bias is None)
    head = {"classifier.weight": np.float32(weight), "classifier.bias": np.float32(bias or [0] * 3)}
    with_tensors(RERANKER, folder, WEIGHTS, lambda _: head)
    config = read_json(RERANKER / "config.json") | {
        "architectures": [f"BertFor{kind}Classification"],
        "id2label": dict(enumerate(NAMES)),
        "label2id": {name: index for index, name in enumerate(NAMES)},
    }
    sentence_files = ("modules.json", "config_sentence_transformers.json")
    return edited_copy(
        folder, folder.with_suffix(".done"), {"config.json": config} | dict.fromkeys(sentence_files)
    )


def codes(report):
    """The fixtures are untrained."""
    return [one["code"] for one in report["findings"] if not one["code"].endswith("near-chance")]


def test_check_describes_an_embedder_and_its_adapter(check):
    report = check(EMBEDDER, "--lora-modules", f"tuned={ADAPTER}")
    assert (report["status"], codes(report)) == (0, [])
    assert report["checkpoint"]["tasks"][0] == "embed"
    assert "Task embed: mean pooling to 16 values, normalized; prompts document" in report["screen"]
    assert list(report["fast_path"]["errors"]) == ["embedding", "layer 0", "head"]
    assert report["fast_path"]["kl"] is None
    assert 0.9999 < report["fast_path"]["difference"]["cosine"] < 1
    assert 0.5 < report["adapters"][0]["difference"]["cosine"] < 0.999


def test_check_doubts_an_untrained_embedder(check):
    report = check(EMBEDDER)
    assert report["retrieval"]["num_right"] < 3
    assert [one["code"] for one in report["findings"]] == ["near-chance"]


@pytest.mark.parametrize("name", ["reranker", "templated"])
def test_check_compares_a_reranker_by_score(check, name):
    report = check(FOLDER / name)
    assert (report["status"], codes(report)) == (0, [])
    assert 0 < report["fast_path"]["difference"]["max_logit_change"] < 0.01
    assert "the score differs by" in report["screen"]


@pytest.mark.parametrize(("kind", "task"), [("Sequence", "classify"), ("Token", "token_classify")])
def test_check_compares_a_classifier_by_label(check, tmp_path, kind, task):
    report = check(classifier(tmp_path / "a", kind))
    assert (report["status"], codes(report)) == (0, [])
    assert report["checkpoint"]["tasks"][0] == task
    assert "3 labels (bad, fair, good), softmax" in report["screen"]
    assert report["fast_path"]["difference"]["label_agreement"] == 1


def test_check_runs_a_language_model_as_an_embedder(check):
    report = check(LLAMA, "--convert", "embed")
    assert report["checkpoint"]["pooling"]["modes"] == ["lasttoken"]
    assert report["fast_path"]["difference"]["cosine"] > 0.9999


@pytest.mark.parametrize(
    ("factor", "code"), [(1e-12, "adapter-no-effect"), (1e30, "output-not-finite")]
)
def test_check_finds_an_adapter_that_does_nothing_or_overflows(check, tmp_path, factor, code):
    def scaled(tensors):
        return {name: value * np.float32(factor) for name, value in tensors.items()}

    folder = with_tensors(ADAPTER, tmp_path, LORA, scaled)
    report = check(EMBEDDER, "--lora-modules", f"odd={folder}")
    assert code in codes(report)


def test_check_finds_an_adapter_with_no_head_on_a_model_with_none(check):
    bare = [LLAMA.parent / "gemma2", "--hf-overrides", '{"architectures": ["Gemma2Model"]}']
    report = check(*bare, "--convert", "classify", "--lora-modules", f"a={ADAPTERS / 'gemma2-all'}")
    assert codes(report) == ["adapter-no-effect"]
    assert "it serves only its adapters" in report["screen"]


def test_a_static_check_reads_the_modules_of_a_model_on_the_hub(tmp_path):
    paths = (path for path in EMBEDDER.rglob("*") if path.is_file())
    files = {str(path.relative_to(EMBEDDER)): path.read_bytes() for path in paths}
    with StubHub({"o/embedder": {"main": files}}) as hub:
        done = run_graft("check", "o/embedder", "--static", "--json", **hub.environment(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["checkpoint"]["pooling"]["modes"] == ["mean"]
    assert WEIGHTS not in hub.downloads


def test_compare_gives_the_cosines_and_neighbours_of_sentence_transformers(compare, tmp_path):
    page = tmp_path / "page.html"
    flags = ["--adapter-b", ADAPTER, "--truncate", "--min-cosine", 0.9999, "--html", page]
    result = compare(RECORDS, EMBEDDER, EMBEDDER, *EXACT, *flags)
    a, b = (np.array(EXPECTED[name])[USED] for name in ("default", "adapted"))
    assert [one["cosine"] for one in result["prompts"]] == pytest.approx((a * b).sum(1), abs=1e-5)
    for side, vectors in {"a": a, "b": b}.items():
        nearest = np.argsort(-vectors @ vectors.T)[:, 1]
        assert [one[side] for one in result["prompts"]] == [RECORDS[i]["text"] for i in nearest]
    assert result["status"] == 1
    assert result["screen"].startswith("FAIL The lowest cosine is")
    assert f"{result['min_cosine']:.6f}" in page.read_text()


def test_compare_gives_the_scores_of_sentence_transformers(compare):
    record = {"query": QUERY, "documents": TEXTS}
    result = compare([record], RERANKER, FOLDER / "templated", *EXACT, "--truncate")
    a, b = np.array(EXPECTED["reranker"]), np.array(EXPECTED["templated"])
    assert result["max_score_change"] == pytest.approx(np.abs(a - b).max(), abs=1e-5)
    in_b = list(np.argsort(-b))
    assert result["prompts"][0]["ranks_in_b"] == [1 + in_b.index(i) for i in np.argsort(-a)[:2]]


class Given:
    description = ""

    def __init__(self, *rows):
        self.values = lambda _: enumerate(np.array(rows, float))


def test_changes_of_rank_by_hand():
    examples = [Example(1, "", "q", documents="stuvwx")]
    question = Question(examples, [], 1, top_k=2, task="rerank")
    result = compare_rankings(Given([6, 5, 4, 3, 2, 1]), Given([1, 9, 4, 3, 2, 0]), question)
    (only,) = result.prompts
    assert (only.a, only.b, only.ranks_in_b) == ("s", "t", [5, 1])
    assert (only.overlap, only.rank_change, only.score_change) == (0.5, 2.5, 5)


def test_copies_of_a_text_tie_and_sizes_may_differ():
    question = Question([Example(n, "", text) for n, text in enumerate("aaab")], [], 1, 2, "embed")
    a, b = Given(*[[1, 2]] * 3, [2, 1]), Given(*[[1, 2, 3]] * 3, [3, 2, 1])
    result = compare_rankings(a, b, question)
    assert (result.top1_agreement.value, result.rank_change.value) == (1, 0)
    assert result.cosine is None
    assert "only their ranks" in result.notes[0]


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_compare_gives_a_classifiers_label_statistics(compare, tmp_path, kind):
    p, q = np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.3, 0.1])
    a, b = (classifier(tmp_path / n, kind, list(np.log(x))) for n, x in {"a": p, "b": q}.items())
    records = [{"text": "a boat", "label": "good"}, {"text": "a mill", "label": "fair"}]
    result = compare(records, a, b, "--html", tmp_path / "page.html")
    assert result["kl"]["value"] == pytest.approx((p * np.log(p / q)).sum(), abs=1e-4)
    assert result["top1_agreement"]["value"] == 0
    if kind == "Sequence":
        assert (result["labels"], result["num_flips"]) == (NAMES, 2)
        assert result["accuracy"]["change"]["value"] == -0.5
    else:
        assert set(result["prompts"][0]["a"]["text"].split()) == {"good"}


@pytest.mark.parametrize("task", ["embed", "rerank", "classify", "token_classify"])
def test_a_server_equals_its_checkpoint_and_itself(compare, tmp_path, task):
    kind = "Sequence" if task == "classify" else "Token"
    model = {"embed": EMBEDDER, "rerank": RERANKER}.get(task) or classifier(tmp_path / "a", kind)
    records = [{"query": QUERY, "documents": TEXTS}] if task == "rerank" else RECORDS
    gate = {"embed": ["--min-cosine", 1], "rerank": ["--max-score-change", 0]}.get(task)
    with Server(model) as server:
        for a in (model, server.url):
            result = compare(records, a, server.url, "--truncate", *(gate or ["--max-kl", 0]))
            assert (result["task"], result["status"]) == (task, 0)


@pytest.mark.parametrize(
    ("records", "words", "message"),
    [
        (RECORDS, [EMBEDDER, EMBEDDER], "line 4: .* add --truncate"),
        (RECORDS[:1], [EMBEDDER, EMBEDDER], "two or more prompts"),
        (RECORDS[:2], [EMBEDDER, LLAMA], "cannot make embeddings"),
        (RECORDS[:2], [EMBEDDER, EMBEDDER, "--max-kl", 1], "--max-kl has nothing to measure"),
        (RECORDS[:2], [EMBEDDER, EMBEDDER, "--task", "rerank"], "line 1: has no query and doc"),
    ],
)
def test_compare_refuses_with_the_cause(compare, records, words, message):
    with pytest.raises(GraftError, match=message):
        compare(records, *words)


def test_bench_refuses_and_rebase_copies(tmp_path):
    refused = run_graft("bench", EMBEDDER)
    assert refused.returncode != 0
    assert "this model makes embeddings" in refused.stderr
    done = run_graft("rebase", EMBEDDER, ADAPTER, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / LORA).read_bytes() == (ADAPTER / LORA).read_bytes()
