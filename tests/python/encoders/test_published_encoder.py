"""all-MiniLM-L6-v2 as it is published, against sentence-transformers."""

import os

import numpy as np
import pytest
from encoder_cases import ENCODERS
from support import read_json

from graft import LLM

MINILM = os.environ.get("GRAFT_TRAINED_ENCODER")
CASES = read_json(ENCODERS / "minilm.json")["cases"]
WANTED = np.array([case["embedding"] for case in CASES])

pytestmark = pytest.mark.skipif(
    not MINILM, reason="set GRAFT_TRAINED_ENCODER to the folder of all-MiniLM-L6-v2"
)


def embeddings(**options):
    texts = [case["text"] for case in CASES]
    outputs = LLM(MINILM, **options).embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


def test_float32_gives_the_same_embeddings():
    np.testing.assert_allclose(embeddings(dtype="float32"), WANTED, rtol=0, atol=1e-4)


def test_the_default_path_keeps_their_directions():
    assert (embeddings() * WANTED).sum(1).min() >= 0.9999


def test_int8_keeps_the_directions_of_sentences():
    # The empty text gets 0.9988: it has too few tokens for their errors to average out.
    assert (embeddings(quantization="int8") * WANTED).sum(1)[1:].min() >= 0.999
