"""Measures the classifier of train.py on the original, on AWQ as stored, and on AWQ once moved."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from distributions import Distributions, Vector, mean_kl
from markdown_table import markdown_table
from numpy.typing import NDArray
from scorer import Scorer

from graft import LLM, LoRARequest, SamplingParams

TOP_K = 256
NUM_RESAMPLES = 2000

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Task:
    answer_ids: list[int]  # false, true
    prompts: list[list[int]]
    labels: list[bool]


@dataclass(frozen=True)
class Result:
    """Each field has one value for each held-out word."""

    labels: NDArray[np.bool_]
    margins: Vector  # the logprob of true less that of false
    kls: Vector

    def auroc(self, chosen: Indices) -> float:
        margins, labels = self.margins[chosen], self.labels[chosen]
        return float(np.mean(np.sign(margins[labels, None] - margins[~labels])) + 1) / 2

    def accuracy(self, chosen: Indices) -> float:
        return float(np.mean((self.margins[chosen] > 0) == self.labels[chosen]))

    def kl(self, chosen: Indices) -> float:
        return float(self.kls[chosen].mean())


METRICS = {"AUROC": Result.auroc, "Accuracy": Result.accuracy, "KL": Result.kl}


def with_graft(task: Task, model: Path, adapter: Path, **options: object) -> Distributions:
    outputs = LLM(model, max_logprobs=TOP_K, max_model_len=64, **options).generate(
        [{"prompt_token_ids": prompt} for prompt in task.prompts],
        SamplingParams(temperature=0, max_tokens=1, logprobs=TOP_K, detokenize=False),
        lora_request=LoRARequest("classifier", 1, adapter),
        use_tqdm=False,
    )
    tops = [output.outputs[0].logprobs[0] for output in outputs]
    logprobs = [[entry.logprob for entry in top.values()] for top in tops]
    return Distributions(np.array([[*top] for top in tops], np.int32), np.float32(logprobs))


def with_peft(task: Task, model: Path, adapter: Path, python: Path) -> Distributions:
    windows = [[*prompt, 0] for prompt in task.prompts]  # a window's last token is only predicted
    with tempfile.TemporaryDirectory() as cache:
        every = Scorer(windows, TOP_K, Path(cache), python, "", True, None).transformers(
            model, adapter
        )
    last = np.cumsum([len(prompt) for prompt in task.prompts]) - 1
    return Distributions(every.token_ids[last], every.logprobs[last])


def judge(task: Task, reference: Distributions, found: Distributions) -> Result:
    def logprobs_of(token_id: int) -> Vector:
        logprobs = found.logprobs[found.token_ids == token_id]
        if len(logprobs) != len(task.prompts):
            sys.exit(f"error: an answer is not among the {TOP_K} likeliest tokens. Raise TOP_K.")
        return logprobs

    def position(side: Distributions, index: int) -> Distributions:
        return Distributions(side.token_ids[[index]], side.logprobs[[index]])

    false, true = map(logprobs_of, task.answer_ids)
    kls = [mean_kl(position(reference, i), position(found, i)) for i in range(len(task.prompts))]
    return Result(np.array(task.labels), true - false, np.array(kls))


def with_interval(statistic: Callable[[Indices], float], size: int) -> str:
    """The 95% bootstrap interval. Every call draws the same resamples."""
    resamples = np.random.default_rng(0).integers(size, size=(NUM_RESAMPLES, size))
    low, high = np.percentile(list(map(statistic, resamples)), [2.5, 97.5])
    return f"{statistic(np.arange(size)):.3f} ({low:.3f} to {high:.3f})"


def row(name: str, result: Result, minus: Result | None = None) -> list[str]:
    def cell(metric: Callable[[Result, Indices], float]) -> str:
        return with_interval(
            lambda chosen: metric(result, chosen) - (metric(minus, chosen) if minus else 0),
            len(result.labels),
        )

    return [name, *map(cell, METRICS.values())]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="what train.py wrote")
    parser.add_argument("original", type=Path, metavar="ORIGINAL")
    parser.add_argument("awq", type=Path, metavar="AWQ")
    parser.add_argument("--control", type=Path, help="a GPTQ copy, which has no channel scales")
    parser.add_argument("--dequantized", type=Path, help="AWQ in float32, to run under PEFT")
    parser.add_argument("--reference-python", type=Path, default=Path(sys.executable))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    task = Task(**json.loads((args.folder / "held-out.json").read_text()))
    adapter, original = args.folder / "adapter", args.original
    runs = {
        "Original": with_graft(task, original, adapter),
        "AWQ, as stored": with_graft(task, args.awq, adapter, lora_rebase="off"),
        "AWQ, moved": with_graft(task, args.awq, adapter, lora_base_model=original),
    }
    if args.control:
        runs["GPTQ"] = with_graft(task, args.control, adapter, lora_base_model=original)
    if args.dequantized:
        with tempfile.TemporaryDirectory() as export:
            words = ["rebase", args.awq, adapter, "--lora-base-model", original, "-o", export]
            subprocess.run([sys.executable, "-m", "graft", *words], check=True, stdout=sys.stderr)
            for name, folder in (("as stored", adapter), ("exported", Path(export))):
                found = with_peft(task, args.dequantized, folder, args.reference_python)
                runs[f"AWQ under PEFT, {name}"] = found
    results = {name: judge(task, runs["Original"], found) for name, found in runs.items()}
    rows = [row(name, result) for name, result in results.items()]
    rows.append(row("Moved less as stored", results["AWQ, moved"], results["AWQ, as stored"]))
    print(markdown_table(["", *METRICS], rows))


if __name__ == "__main__":
    main()
