"""Runs lm-eval on graft, both ways that it runs on vLLM, and holds the results against `hf`.

Needs lm-eval[api], torch, transformers and peft beside graft. Exits with 1 if a score differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graft.commands.bench.servers import Graft, Setup, serve

TASK = Path(__file__).resolve().parent / "lm_eval_task"
GRAFT = [sys.executable, "-m", "graft"]
SCORES = [("choose", "acc,none"), ("choose", "acc_norm,none"), ("answer", "exact_match,last-word")]


@dataclass
class Result:
    scores: list[float]
    loglikelihoods: list[float]
    answers: list[str]


def evaluate(launcher: list[str], backend: str, model_args: str, batch_size: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        words = ["--model", backend, "--model_args", model_args, "--batch_size", batch_size]
        words += ["--include_path", ".", "--tasks", "choose,answer", "--device", "cpu"]
        words += ["--output_path", folder, "--log_samples"]
        run = subprocess.run(
            [*launcher, "-m", "lm_eval", *words], cwd=TASK, capture_output=True, text=True
        )
        if run.returncode:
            sys.exit(run.stderr)

        def responses(task: str) -> list[list[str]]:
            lines = next(Path(folder).rglob(f"samples_{task}_*")).read_text().split("\n")[:-1]
            return [response for line in lines for response in json.loads(line)["resps"]]

        results = json.loads(next(Path(folder).rglob("results_*")).read_text())["results"]
        return Result(
            [results[task][metric] for task, metric in SCORES],
            [float(response[0][0]) for response in responses("choose")],
            [response[0] for response in responses("answer")],
        )


def results(model: str, adapter: Path | None, dtypes: list[str]) -> Iterator[tuple[str, Result]]:
    """That of transformers and PEFT comes first."""
    peft, lora = (f",{key}={adapter}" if adapter else "" for key in ("peft", "lora_local_path"))
    yield (
        "hf float32",
        evaluate([sys.executable], "hf", f"pretrained={model},dtype=float32{peft}", "8"),
    )
    for dtype in dtypes:
        arguments = f"pretrained={model},dtype={dtype}{lora}"
        yield f"vllm {dtype}", evaluate([*GRAFT, "as-vllm"], "vllm", arguments, "auto")
        modules = ["--lora-modules", f"adapter={adapter}"] if adapter else []
        flags = ["--dtype", dtype, *modules]
        with serve(Graft(model, flags), Setup()) as server:
            name = "adapter" if adapter else "base"
            arguments = f"model={name},tokenizer={model},base_url={server.url}/v1/completions"
            result = evaluate([sys.executable], "local-completions", arguments, "8")
        yield f"local-completions {dtype}", result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id.")
    parser.add_argument("--adapter", type=lambda path: Path(path).resolve())
    parser.add_argument("--dtypes", nargs="+", default=["auto"])
    args = parser.parse_args()
    wanted, all_agree = None, True
    print(f"{'backend':26} acc   acc_norm exact  largest difference  same answers")
    for name, result in results(args.model, args.adapter, args.dtypes):
        wanted = wanted or result
        all_agree &= result.scores == wanted.scores
        pairs = zip(result.loglikelihoods, wanted.loglikelihoods, strict=True)
        difference = max(abs(got - want) for got, want in pairs)
        same = sum(got == want for got, want in zip(result.answers, wanted.answers, strict=True))
        scores = "{:.3f} {:.3f}    {:.3f}".format(*result.scores)
        print(f"{name:26} {scores}  {difference:<18.1e}  {same}/{len(wanted.answers)}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
