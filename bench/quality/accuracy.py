"""Measures the accuracy that graft's fast path costs, beside what quantization costs."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from bench.markdown_table import markdown_table
from bench.quality.distributions import largest_difference, mean_kl
from bench.quality.scorer import Scorer
from graft._core import GraftError
from graft.base.gguf import is_gguf

WINDOW = 512
MAX_KL = 0.003
MAX_SHARE_OF_QUANTIZATION = 0.1
HEADER = [
    "Checkpoint",
    "Adapter",
    "float32 against transformers, largest difference",
    "KL of the fast path",
    "KL of quantization",
    "Within budget",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("original", type=Path, help="the folder of the unquantized model")
    add(
        "--checkpoint",
        type=Path,
        nargs="+",
        action="append",
        required=True,
        metavar=("FOLDER", "DEQUANTIZED"),
        help="a folder or GGUF file, and maybe its weights in float32 for transformers; repeatable",
    )
    add("--adapter", type=Path, action="append", default=[], help="adds rows; repeatable")
    add("--windows", type=int, default=5, help=f"how many windows of {WINDOW} tokens to score")
    add("--top-k", type=int, default=2048, help="tokens compared at each position")
    add("--reference-python", type=Path, default=sys.executable, help="has transformers and peft")
    add("--cache", type=Path, default=Path(".cache/accuracy"), help="holds the float32 results")
    add("--quantization", default="", help="as for graft serve")
    add("--no-int8-rounding", action="store_true", help="as for graft serve")
    add("--num-threads", type=int, help="as for graft serve")
    arguments = parser.parse_args()
    if min(arguments.windows, arguments.top_k) < 1:
        parser.error("--windows and --top-k must be at least 1")
    if any(len(folders) > 2 for folders in arguments.checkpoint):
        parser.error("--checkpoint takes one or two folders; repeat it for each checkpoint")
    checkpoints = [folder for folders in arguments.checkpoint for folder in folders]
    for folder in [arguments.original, *checkpoints, *arguments.adapter]:
        if not folder.is_dir() and not (folder in checkpoints and is_gguf(folder)):
            parser.error(f"{folder} is not a folder")
    return arguments


def prose() -> str:
    """Returns the long paragraphs of the language reference that comes with Python."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    paragraphs = (" ".join(b.split()) for b in blocks if len(b) > 200 and b[0].isalpha())
    return "\n\n".join(dict.fromkeys(paragraphs))


def prose_windows(model: Path, count: int) -> list[list[int]]:
    """Returns windows spread evenly over the text."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    prefix = tokenizer.encode("").ids  # BOS, if the model has one
    token_ids = tokenizer.encode(prose(), add_special_tokens=False).ids
    stride = len(token_ids) // count
    if stride < WINDOW:
        sys.exit(f"error: --windows: the text has only {len(token_ids) // WINDOW}")
    return [(prefix + token_ids[i * stride :])[:WINDOW] for i in range(count)]


def measure(
    scorer: Scorer, original: Path, folders: list[Path], adapters: list[Path]
) -> Iterator[list[str]]:
    model, *dequantized = folders
    # Without an adapter: one trained on the original can misfit a checkpoint with rescaled
    # channels, and that must not widen the budget.
    cost = mean_kl(scorer.transformers(original, None), scorer.float32(model, None))
    for adapter in [None, *adapters]:
        exact = scorer.float32(model, adapter)
        difference = ""
        if dequantized:
            reference = scorer.transformers(dequantized[0], adapter)
            difference = f"{largest_difference(reference, exact):.1e}"
        kl = mean_kl(exact, scorer.fast(model, adapter))
        verdict = "yes" if kl < min(MAX_KL, MAX_SHARE_OF_QUANTIZATION * cost) else "no"
        names = [model.name, adapter.name if adapter else "none"]
        yield [*names, difference, f"{kl:.2g}", f"{cost:.3g}", verdict]


def main() -> None:
    arguments = parse_arguments()
    scorer = Scorer(
        windows=prose_windows(arguments.original, arguments.windows),
        top_k=arguments.top_k,
        cache=arguments.cache,
        reference_python=arguments.reference_python,
        quantization=arguments.quantization,
        int8_rounding=not arguments.no_int8_rounding,
        num_threads=arguments.num_threads,
    )
    rows: list[list[str]] = []
    try:
        for folders in arguments.checkpoint:
            rows += measure(scorer, arguments.original, folders, arguments.adapter)
    except GraftError as error:
        sys.exit(f"error: {error}")
    original = scorer.transformers(arguments.original, None)
    num_positions, top_k = original.token_ids.shape
    print(markdown_table(HEADER, rows))
    print(
        f"\n{num_positions} positions. The {top_k} likeliest tokens of each hold "
        f"{original.mean_mass():.2%} of the original's probability."
    )


if __name__ == "__main__":
    main()
