"""Times the first request of an adapter that is not in memory."""

import argparse
import os
import statistics
from pathlib import Path

from bench.markdown_table import markdown_table
from bench.models.llama import NUM_ADAPTERS
from graft.commands.bench.servers import Graft, Setup, adapter_name, serve

PROMPT = list(range(10, 26))


def drop_from_page_cache(folder: Path) -> None:
    with (folder / "adapter_model.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_cold(models: Path) -> None:
    """With room for one adapter, each is cold for its first request and warm for its second."""
    flags = [f"--lora-dir={models}", "--max-cpu-loras=1", "--no-enable-prefix-caching"]
    rows = []
    with serve(Graft(models / "awq", flags), Setup(1, 64)) as server:

        def first_token_ms(adapter: int | None) -> float:
            reply = server.complete(PROMPT, 1, adapter)
            return 1000 * (reply.first_token - reply.sent)

        first_token_ms(None)
        for place in ("on disk", "in the page cache"):
            warm, extra = [], []
            for adapter in range(NUM_ADAPTERS):
                if place == "on disk":
                    drop_from_page_cache(models / adapter_name(adapter))
                cold_ms = first_token_ms(adapter)
                warm.append(first_token_ms(adapter))
                extra.append(cold_ms - warm[-1])
            figures = (statistics.median(warm), statistics.median(extra), max(extra))
            rows.append([place, *(f"{figure:.0f}" for figure in figures)])
    print(markdown_table(["Files", "Warm, ms", "Extra when cold, ms", "Largest extra, ms"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="MODELS", help="what bench.models.make wrote")
    run_cold(parser.parse_args().models)
