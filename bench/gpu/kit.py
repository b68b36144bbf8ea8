"""Builds and gathers what `./run gpu` needs on a machine with no network, into .gpu-kit.

Time on a GPU is dear, so the programs are built here. That machine needs a C++ runtime no older
than this one's, and a Python with transformers' own dependencies.
"""

import argparse
import json
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/gpu"
KIT = ROOT / ".gpu-kit"
ARCHIVE = KIT / "files.tar.xz"
MAX_TREE_BYTES = 61 << 20  # with tar's headers, 64 MiB
MAX_CORPUS_BYTES = 10 << 20

PROGRAMS = [
    "bench/gpu/gpu_*",
    "bench/gpu/probes.fatbin",
    "simulator/libcuda.so.1",
    "src/python/_core*.so",
    "tests/cpp/graft_tests",
    "tests/cuda/cuda_*_test",
]
# What graft and its tests need beyond what transformers does.
WHEELS = [
    "httptools",
    "httpx",
    "llguidance",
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

Files = dict[str, Path]  # by their names in the archive


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True)


def build_programs(python: Path, architecture: str) -> Files:
    build, venv = WORK / "cmake", WORK / "venv"
    output_of(python, "-m", "venv", venv)
    output_of(venv / "bin/pip", "install", "--quiet", "nanobind")
    options = [
        f"-DPython_EXECUTABLE={venv / 'bin/python'}",
        f"-DGRAFT_CUDA_ARCHITECTURES={architecture}",
        "-DCMAKE_EXE_LINKER_FLAGS=-s",
        "-DGRAFT_KERNELS=portable",
        "-DGRAFT_MPI=OFF",
        "-DGRAFT_BUILD_PYTHON=ON",
        "-DGRAFT_BUILD_TESTS=ON",
    ]
    output_of("cmake", "-B", build, *options)
    subprocess.run(["cmake", "--build", build], check=True)
    files = {str(file.relative_to(build)): file for each in PROGRAMS for file in build.glob(each)}
    linked = output_of("ldd", build / "tests/cpp/graft_tests")
    for name, path in re.findall(r"(lib(?:fmt|pcre2)\S+) => (\S+)", linked):
        files[f"lib/{name}"] = Path(path).resolve()
    return files


def gather_packages(python: Path, present: Sequence[str]) -> Path:
    wheels, site = WORK / "wheels", WORK / "packages"
    for folder in (wheels, site):
        shutil.rmtree(folder, ignore_errors=True)
    command = [python, "-m", "pip", "download", "-q", "--only-binary=:all:", f"--dest={wheels}"]
    output_of(*command, *WHEELS)
    # What gguf needs, transformers does too, and NumPy is too large to carry.
    output_of(*command, "--no-deps", "gguf")
    for wheel in wheels.iterdir():
        if wheel.name.partition("-")[0].replace("_", "-") not in present:
            shutil.unpack_archive(wheel, site, "zip")
    output_of("strip", "--strip-debug", *site.rglob("*.so"))
    return site


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def sample_corpus(corpus: Path, groups: Sequence[str]) -> Iterator[Path]:
    """Takes a case of each group in turn, with its folders, for as long as they fit."""
    folders = [*corpus.glob("models/*"), *corpus.glob("adapters/*")]
    ranked = [
        (place, case)
        for group in groups
        for place, case in enumerate(sorted((corpus / "cases" / group).glob("*.json")))
    ]
    taken = {corpus / "images"}
    for _, case in sorted(ranked):
        text = case.read_text()
        named = {each for each in folders if json.dumps(str(each.relative_to(corpus))) in text}
        if sum(map(size_of, taken | named | {case})) <= MAX_CORPUS_BYTES:
            taken |= named | {case}
    yield from sorted(taken)


def write_archive(files: Files) -> None:
    """Every program holds the kernels. With a dictionary this large, they are stored once."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]
    with (
        lzma.open(ARCHIVE, "wb", filters=filters) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for name, path in files.items():
            archive.add(path, name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run gpu-kit", description=__doc__)
    add = parser.add_argument
    add("--python", type=Path, default=sys.executable, help="a Python of that machine's version")
    add("--architecture", default="90", help="its GPU's compute capability; default: 90")
    add("--has", nargs="+", default=[], metavar="PACKAGE", help="Python packages that it has")
    add(
        "--corpus",
        nargs="+",
        metavar=("CHECKER", "GROUP"),
        help="a conformance checker with its folder corpus/ beside it, and the groups to sample",
    )
    arguments = parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    files = build_programs(arguments.python, arguments.architecture)
    files["packages"] = gather_packages(arguments.python, arguments.has)
    if arguments.corpus:
        checker = Path(arguments.corpus[0])
        files["check.py"] = checker
        for path in sample_corpus(checker.parent / "corpus", arguments.corpus[1:]):
            files[str(path.relative_to(checker.parent))] = path
    write_archive(files)

    tree = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    total = size_of(KIT) + sum(size_of(ROOT / name) for name in tree)
    print(f"The checkout and {KIT.name} take {total / 2**20:.1f} MiB.")
    if total > MAX_TREE_BYTES:
        sys.exit(f"error: that is over {MAX_TREE_BYTES >> 20} MiB. Name more packages with --has.")


if __name__ == "__main__":
    main()
