"""Gathers what `./run gpu` needs on a machine with no network, into .gpu-kit.

That machine must have a C++ compiler, nvcc, CMake, ninja, and a Python with transformers' own
dependencies. The C++ libraries are this machine's Debian packages, so its C++ runtime must be no
older than this one's.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".gpu-kit"
MAX_TREE_BYTES = 64 << 20
MAX_CORPUS_BYTES = 20 << 20

LIBRARIES = [
    "libfmt-dev",
    "libgmock-dev",
    "libgtest-dev",
    "libpcre2-8-0",
    "libpcre2-dev",
    "librapidcheck-dev",
    "libxxhash-dev",
    "nlohmann-json3-dev",
]
# What graft, its build and its tests need beyond what transformers does.
WHEELS = [
    "httptools",
    "httpx",
    "llguidance",
    "nanobind",
    "openai",
    "prometheus-client",
    "psutil",
    "pydantic",
    "pytest",
    "starlette",
    "uvicorn",
    "uvloop",
    "zstandard",
]


def lines_of(*command: str) -> list[str]:
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def gather_libraries() -> None:
    """Links become files, because not every way of carrying a folder keeps them."""
    files = [Path(name) for name in lines_of("dpkg-query", "--listfiles", *LIBRARIES)]
    files += [
        each for file in files if file.is_symlink() for each in file.parent.glob(f"{file.name}.*")
    ]
    for file in files:
        if file.is_file() and not file.is_relative_to("/usr/share/doc"):
            copy(file, KIT / file.relative_to("/"))


def gather_wheels(python_version: str) -> None:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_31", "_2_28", "_2_17", "2014")]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", *platforms, f"--dest={KIT / 'wheels'}"]
    subprocess.run([*command, *WHEELS], check=True)
    # What gguf needs, transformers does too, and NumPy is too large to carry.
    subprocess.run([*command, "--no-deps", "gguf"], check=True)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def gather_corpus(checker: Path, groups: list[str]) -> None:
    """Takes a case of each group in turn, for as long as they fit."""
    source, target = checker.parent / "corpus", KIT / "corpus"
    copy(checker, KIT / "check.py")
    copy(source / "images", target / "images")
    ranked = [
        (place, case)
        for group in groups
        for place, case in enumerate(sorted((source / "cases" / group).glob("*.json")))
    ]
    for _, case in sorted(ranked):
        text = case.read_text()
        folders = [*source.glob("models/*"), *source.glob("adapters/*")]
        named = [each.relative_to(source) for each in folders]
        parts = [each for each in named if json.dumps(str(each)) in text]
        parts = [
            each for each in [case.relative_to(source), *parts] if not (target / each).exists()
        ]
        if size_of(target) + sum(size_of(source / part) for part in parts) <= MAX_CORPUS_BYTES:
            for part in parts:
                copy(source / part, target / part)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run gpu-kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version; default: 3.12")
    parser.add_argument(
        "--corpus",
        nargs="+",
        metavar=("CHECKER", "GROUP"),
        help="a conformance checker with its folder corpus/ beside it, and the groups to sample",
    )
    arguments = parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    gather_libraries()
    gather_wheels(arguments.python)
    if arguments.corpus:
        gather_corpus(Path(arguments.corpus[0]), arguments.corpus[1:])

    files = lines_of("git", "ls-files", "--cached", "--others", "--exclude-standard")
    total = size_of(KIT) + sum(size_of(ROOT / name) for name in files)
    print(f"The checkout and {KIT.name} take {total / 2**20:.1f} MiB.")
    if total > MAX_TREE_BYTES:
        sys.exit(f"error: that is over {MAX_TREE_BYTES >> 20} MiB. Remove untracked files.")


if __name__ == "__main__":
    main()
