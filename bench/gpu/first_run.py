"""Tests and times graft on a GPU, with no network, and writes one report as it goes."""

import argparse
import difflib
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.gpu.kit import ARCHIVE, KIT, ROOT, WORK
from bench.gpu.report import Job, Outcome, Report

SITE = WORK / "site"
NUM_CORES = len(os.sched_getaffinity(0))
# Engines that share the GPU must each leave room for the others.
SHARE_OF_MEMORY = "--gpu-memory-utilization=0.05"


@dataclass
class Run:
    report: Report
    build: Path
    is_rehearsal: bool
    architecture: str

    def jobs(self, seconds: int, jobs: list[Job], at_once: int = 1) -> list[Outcome]:
        """The simulator is thousands of times slower, and its machine may have few cores."""
        return self.report.run(seconds * (20 if self.is_rehearsal else 1), jobs, at_once)

    def skip(self, title: str, reason: str) -> None:
        self.report.add(title, Outcome("skipped", reason))

    def module(self, name: str, *arguments: object) -> list[object]:
        """The command for a benchmark, at toy sizes in a rehearsal."""
        return [sys.executable, "-m", f"bench.{name}", *arguments, *["--toy"] * self.is_rehearsal]

    def op_tests(self) -> list[Path]:
        pattern = "cuda_stream_test" if self.is_rehearsal else "cuda_*_test"
        return sorted((self.build / "tests/cuda").glob(pattern))


def unpack_kit() -> Path:
    with tarfile.open(ARCHIVE) as files:
        files.extractall(WORK / "kit", filter="data")
    return WORK / "kit"


def install(build: Path) -> None:
    shutil.copytree(ROOT / "python/graft", SITE / "graft", dirs_exist_ok=True)
    for module in (build / "src/python").glob("_core*.so"):
        shutil.copy(module, SITE / "graft")
    launcher = WORK / "graft"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m graft "$@" $GRAFT_FLAGS\n')
    launcher.chmod(0o755)


def compare_bits(run: Run) -> None:
    program = [run.build / "bench/gpu/gpu_bits", run.build / "bench/gpu/probes.fatbin"]
    simulator = {
        "LD_LIBRARY_PATH": f"{run.build / 'simulator'}:{run.build / 'lib'}",
        "GRAFT_SIM_CARD": f"sm_{run.architecture}",
        "GRAFT_SIM_EXACT": "1",
    }
    # In a rehearsal the simulator plays the card too.
    on_card = Job("Bits of the card", program, simulator if run.is_rehearsal else {})
    card, simulated = run.jobs(60, [on_card, Job("Bits of the simulator", program, simulator)], 2)
    (run.report.path.parent / f"bits-sm{run.architecture}.txt").write_text(card.output)
    changes = "\n".join(
        difflib.unified_diff(simulated.output.splitlines(), card.output.splitlines(), n=0)
    )
    run.report.add(
        "The card against the simulator", Outcome("failed" if changes else "passed", changes)
    )


def test_ops(run: Run) -> None:
    jobs = [Job(test.name, [test, "--gtest_brief=1"]) for test in run.op_tests()]
    # An engine wants nine tenths of the card to be free, so those tests run alone.
    with_engines = [job for job in jobs if "engine" in job.title]
    run.jobs(60, [job for job in jobs if job not in with_engines], NUM_CORES)
    tests = "On/Invariance.ARequest*/portable" if run.is_rehearsal else "*Invariance*"
    command = [run.build / "tests/cpp/graft_tests", "--gtest_brief=1", f"--gtest_filter={tests}"]
    run.jobs(120, [*with_engines, Job("Invariance", command)])


def sanitize(run: Run) -> None:
    if run.is_rehearsal or not shutil.which("compute-sanitizer"):
        return run.skip("compute-sanitizer", "It needs a real GPU, and to be on the PATH.")
    # The self-test launches every variant of the tuned kernels, on small inputs.
    test = [run.build / "tests/cuda/cuda_self_test_test", "--gtest_brief=1"]
    jobs = [
        Job(tool, ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *test])
        for tool in ("memcheck", "racecheck", "initcheck", "synccheck")
    ]
    run.jobs(90, jobs, len(jobs))


def test_models(run: Run) -> None:
    tests = [sys.executable, "-m", "pytest", "-q", "tests/python/engine/test_reference.py"]
    tests += ["-k", "llama-awq"] * run.is_rehearsal
    run.jobs(120, [Job("Models against transformers", tests)])
    tests = [sys.executable, "-m", "pytest", "-q", "tests/python/containers/test_gguf_families.py"]
    tests += ["-k", "quantized_files" + " and llama" * run.is_rehearsal]
    run.jobs(60, [Job("GGUF files against transformers", tests)])
    jobs = []
    cases = sorted(run.build.glob("corpus/cases/*/*.json"))[: 1 if run.is_rehearsal else None]
    checker = [sys.executable, run.build / "check.py", "--graft", WORK / "graft"]
    for group in sorted({case.parent.name for case in cases}):
        names = [f"{group}/{case.stem}" for case in cases if case.parent.name == group]
        for mode, flag in (("with graphs", ""), ("without graphs", "--enforce-eager")):
            flags = {"GRAFT_FLAGS": f"{SHARE_OF_MEMORY} {flag}"}
            jobs.append(Job(f"Corpus, {group}, {mode}", [*checker, *names], flags))
    run.jobs(120, jobs, min(NUM_CORES, 8))


def time_kernels(run: Run) -> None:
    toy = ["--toy"] * run.is_rehearsal
    run.jobs(80, [Job("Every variant of the matmul", [run.build / "bench/gpu/gpu_tiles", *toy])])


def time_server(run: Run) -> None:
    rounds = f"--rounds={1 if run.is_rehearsal else 5}"
    run.jobs(150, [Job("graft serve", run.module("gpu.serving", WORK, rounds))])


def profile(run: Run) -> None:
    run.jobs(90, [Job("Each kernel of a step", run.module("gpu.steps", WORK))])


def time_baselines(run: Run) -> None:
    if run.is_rehearsal or not importlib.util.find_spec("torch"):
        return run.skip("Baselines", "They need a real GPU, and PyTorch.")
    run.jobs(40, [Job("PyTorch's kernels", run.module("gpu.torch_baselines"))])
    run.jobs(90, [Job("transformers with PEFT", run.module("gpu.peft_baseline"))])


STAGES: dict[str, Callable[[Run], None]] = {
    "bits": compare_bits,
    "ops": test_ops,
    "sanitizer": sanitize,
    "models": test_models,
    "kernels": time_kernels,
    "server": time_server,
    "profile": profile,
    "baselines": time_baselines,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run gpu", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="*", choices=STAGES, default=list(STAGES), help="default: all")
    add("--out", type=Path, default=WORK, help="the folder for the report")
    add("--rehearse", action="store_true", help="run on the simulator, at toy sizes")
    add("--built", type=Path, metavar="FOLDER", help="use this build, and need no kit")
    arguments = parser.parse_args()
    if not arguments.built and not KIT.is_dir():
        parser.error(f"{KIT.name} is missing. Make it with ./run gpu-kit where there is a network.")
    if not arguments.rehearse and not shutil.which("nvidia-smi"):
        parser.error("nvidia-smi is missing. Without a GPU, use --rehearse.")
    return arguments


def find_architecture() -> str:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).split()[0].replace(".", "")


def main() -> int:
    arguments = parse_arguments()
    out, build = arguments.out.resolve(), (arguments.built or unpack_kit()).resolve()
    os.chdir(ROOT)
    libraries = [str(build / "simulator")] if arguments.rehearse else []
    libraries += filter(None, [str(build / "lib"), os.getenv("LD_LIBRARY_PATH")])
    environment = os.environ | {
        "GRAFT_DEVICE": "cuda",
        "GRAFT_FIXTURES": str(ROOT / "tests/fixtures"),
        "HF_HUB_OFFLINE": "1",
        "LD_LIBRARY_PATH": ":".join(libraries),
        "PYTHONPATH": f"{SITE}:{build / 'packages'}",
        "PYTHONUNBUFFERED": "1",
    }
    heading = "A rehearsal on the simulator" if arguments.rehearse else "graft on a GPU"
    report = Report(out / "report.md", heading, environment)
    run = Run(
        report, build, arguments.rehearse, "90" if arguments.rehearse else find_architecture()
    )
    if not arguments.rehearse:
        run.jobs(10, [Job("The card", ["nvidia-smi"])])
    install(build)
    # The large model is written while the tests run.
    with ThreadPoolExecutor(1) as pool:
        needs_model = not arguments.rehearse and {"server", "profile"} & set(arguments.stages)
        writing = [Job("Write the 8B model", run.module("models.repeated", WORK))]
        written = pool.submit(run.jobs, 240, writing if needs_model else [])
        for name in arguments.stages:
            if name in ("server", "profile", "baselines"):
                written.result()
            STAGES[name](run)
    print(f"Failed: {', '.join(report.failures()) or 'nothing'}. The report is {report.path}.")
    return 1 if report.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
