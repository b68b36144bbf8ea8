import os
import subprocess
import sys

import pytest
from support import PATIENCE_SECONDS, ROOT

# Taken before a fixture moves the user's caches away. The hub is off, so nothing is downloaded.
ENVIRONMENT = dict(os.environ)


def test_the_example_puts_the_right_document_first():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/retrieval.py"],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        env=ENVIRONMENT,
    )
    if "not in the download cache" in done.stderr:
        pytest.skip("run examples/retrieval.py once, to download its models")
    assert done.returncode == 0, done.stderr
    best = done.stdout.splitlines()[1::4]  # a question has three candidates
    for line, word in zip(best, ("refunded", "password", "Parcels"), strict=True):
        assert word in line, done.stdout
