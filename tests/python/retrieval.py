"""The tiny embedder and rerankers, and what sentence-transformers makes of some texts."""

import numpy as np
from support import FIXTURES, read_json

FOLDER = FIXTURES / "retrieval"
EMBEDDER, ADAPTER = FOLDER / "embedder", FOLDER / "adapter"
EXPECTED = read_json(FOLDER / "expected.json")
TEXTS, QUERY = EXPECTED["texts"], EXPECTED["query_text"]
SHORT = TEXTS[:-1]  # the last is too long for the models


def assert_expected(values, name, count=None):
    np.testing.assert_allclose(values, EXPECTED[name][:count], atol=1e-5, rtol=0)
