"""Runs clang-tidy over every C++ file in the repository, given a configured build folder.

Most of clang-tidy's time goes into parsing the libraries' headers. Files that the build compiles
as one unit are therefore checked as one, and a unit that passed is remembered, by the hash of its
preprocessed text, and not checked again until that changes.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Earlier versions also search the libraries' headers, which takes them more than twice as long.
CLANG_TIDY = "clang-tidy-22"
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "graft-clang-tidy"
# Files that the build leaves out, such as the examples, are checked with the flags of this one.
DEFAULT_SOURCE = ROOT / "src/api/engine.cpp"
# A test compiles this one itself, with MPI as the ranks' program has it.
NCCL_STAND_IN = ROOT / "tests/python/engine/gpu/stand_in_nccl.cpp"
# These need the CUDA toolkit's headers, so they are checked only where nvcc was found.
CUDA_FOLDERS = ("src/backend/cuda/", "tests/cuda/", "tests/simulator/", "bench/gpu/")
# Assertions are checked too, and how fmt is linked does not matter.
DROPPED = ("-DNDEBUG", "-DFMT_")


def flags_of(command: str) -> list[str]:
    """Keeps the arguments that decide what a file means, and drops those only GCC understands."""
    words = shlex.split(command)
    flags = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-isystem":
            flags += [word, following]
        elif word.startswith(("-D", "-I", "-std=", "-m")) and not word.startswith(DROPPED):
            flags.append(word)
    return flags


def read_flags(build: Path) -> dict[Path, list[str]]:
    """Returns each file's flags. A kernel gets those of the last instruction set."""
    entries = json.loads((build / "compile_commands.json").read_text())
    real = (entry for entry in entries if "-DGRAFT_ISA=wide" not in entry["command"])
    return {Path(entry["file"]): flags_of(entry["command"]) for entry in real}


def check(source: Path, flags: list[str]) -> bool:
    text = subprocess.run(["c++", "-E", "-P", "-C", *flags, source], capture_output=True).stdout
    key = (ROOT / ".clang-tidy").read_bytes() + text.replace(bytes(ROOT), b"")
    stamp = PASSED / hashlib.sha256(key).hexdigest()
    if text and stamp.exists():
        return True
    command = [CLANG_TIDY, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{source}:\n{result.stdout}{result.stderr}", flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    flags = read_flags(Path(sys.argv[1]))
    names = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True).splitlines()
    if ROOT / "src/backend/cuda/open.cpp" not in flags:
        names = [name for name in names if not name.startswith(CUDA_FOLDERS)]
    flags[NCCL_STAND_IN] = next(flags[s] for s in flags if "graft-rank.dir" in str(s))
    units = [source for source in flags if source.name.startswith("unity_")]
    joined = {name for unit in units for name in re.findall('#include "(.*)"', unit.read_text())}
    sources = units + [ROOT / name for name in names if str(ROOT / name) not in joined]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(
            pool.map(check, sources, (flags.get(s, flags[DEFAULT_SOURCE]) for s in sources))
        )
    print(f"clang-tidy: {sum(results)} of {len(sources)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
