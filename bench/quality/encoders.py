"""Checks published encoders, and adapters trained on them, against the libraries that made them."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.markdown_table import markdown_table
from bench.quality.encoder_jobs import MODELS, QUERY, Kind, folder_of, sample_texts
from graft import LLM, LoRARequest, PoolingParams

Answers = list[NDArray[Any]]

MAX_DIFFERENCE = 1e-4
MIN_COSINES = {"default": 0.9999, "int8": 0.999}
PATHS: dict[str, dict[str, str]] = {
    "float32": {"dtype": "float32"},
    "default": {},
    "int8": {"quantization": "int8"},
}
HEADER = [
    "Model",
    "Adapter",
    "float32, largest difference",
    "Default, least cosine",
    "int8, least cosine",
    "Within budget",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="checks the models whose names contain this")
    add("--texts", type=int, default=12, help="how many texts each model reads")
    add("--reference-python", type=Path, default=sys.executable, help="has sentence-transformers")
    add("--cache", type=Path, default=Path(".cache/encoders"), help="holds the adapters and values")
    add("--num-threads", type=int, help="as for graft serve")
    return parser.parse_args()


def run_reference(names: list[str], args: argparse.Namespace) -> None:
    missing = [
        n for n in names if not (folder_of(n, args.cache, args.texts) / "adapted.npz").exists()
    ]
    command = [
        args.reference_python,
        "-m",
        "bench.quality.encoder_reference",
        args.cache,
        str(args.texts),
    ]
    if missing and subprocess.run([*command, *missing]).returncode != 0:
        sys.exit("error: the reference failed. Check --reference-python.")


def answers(llm: LLM, kind: Kind, texts: list[str], lora: LoRARequest | None) -> Answers:
    """Each text's embedding or logits. A cross-encoder's scores make one vector."""
    if kind == "score":
        scored = llm.score(QUERY, texts, lora_request=lora, use_tqdm=False)
        return [np.array([one.outputs.score for one in scored])]
    params = PoolingParams(task=kind, use_activation=None if kind == "embed" else False)
    return [
        one.outputs.data for one in llm.encode(texts, params, lora_request=lora, use_tqdm=False)
    ]


def largest_difference(found: Answers, wanted: Answers) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(found, wanted, strict=True)]))


def least_cosine(found: Answers, wanted: Answers) -> float:
    pairs = [
        (a.ravel().astype(float), b.ravel().astype(float))
        for a, b in zip(found, wanted, strict=True)
    ]
    return float(np.min([a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in pairs]))


def rows_for(name: str, args: argparse.Namespace) -> list[list[str]]:
    folder, texts = folder_of(name, args.cache, args.texts), sample_texts(args.texts)
    loras = {"base": None, "adapted": LoRARequest("trained", 1, folder / "adapter")}
    found = {}
    for path, options in PATHS.items():
        llm = LLM(name, num_threads=args.num_threads, **options)
        for side, lora in loras.items():
            found[side, path] = answers(llm, MODELS[name], texts, lora)
    rows = []
    for side, lora in loras.items():
        wanted = list(np.load(folder / f"{side}.npz").values())
        difference = largest_difference(found[side, "float32"], wanted)
        cosines = {path: least_cosine(found[side, path], wanted) for path in MIN_COSINES}
        passes = difference <= MAX_DIFFERENCE and all(
            cosines[path] >= least for path, least in MIN_COSINES.items()
        )
        figures = [f"{difference:.1e}", *(f"{cosine:.6f}" for cosine in cosines.values())]
        rows.append(
            [name.split("/")[1], "trained" if lora else "none", *figures, "yes" if passes else "no"]
        )
    return rows


def main() -> None:
    args = parse_arguments()
    names = [name for name in MODELS if args.only in name]
    run_reference(names, args)
    rows = [row for name in names for row in rows_for(name, args)]
    print(markdown_table(HEADER, rows))
    sys.exit(any(row[-1] == "no" for row in rows))


if __name__ == "__main__":
    main()
