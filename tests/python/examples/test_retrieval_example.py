import runpy
import subprocess
import sys

import pytest
from support import PATIENCE_SECONDS, ROOT

from graft import GraftError
from graft.checkpoint.hub import Hub

EXAMPLE = ROOT / "examples/retrieval.py"


def test_the_example_puts_the_right_document_first():
    names = runpy.run_path(EXAMPLE)
    for model in (names["EMBEDDER"], names["RERANKER"]):
        try:
            Hub().model(model)
        except GraftError:
            pytest.skip(f"{model} is not in the download cache")
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=PATIENCE_SECONDS)
    best = output.splitlines()[1 :: 1 + names["NUM_CANDIDATES"]]
    assert len(best) == 3
    for line, word in zip(best, ("refunded", "password", "Parcels"), strict=True):
        assert word in line, output
