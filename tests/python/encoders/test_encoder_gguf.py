"""Encoders as llama.cpp's converter writes them."""

import numpy as np
import pytest
from containers.gguf_cases import rewrite
from encoder_cases import (
    ENCODERS,
    FAST_QUANTIZED,
    FLOAT32,
    INPUTS,
    assert_matches,
    cases_on,
    family_of,
    request_for,
    start,
    values_of,
)
from gguf_patches import unpack

from graft import CheckpointError, _core

FILES = ENCODERS / "gguf"


@pytest.mark.parametrize("model", ["bert", "distilbert-seq"])
def test_a_file_matches_its_original_and_takes_its_adapters(model):
    engine = start(FILES / f"{model}.gguf", dtype="float32")
    # The converter drops BERT's pooler, which its sequence classifiers read.
    cases = [case for case in cases_on(model) if model != "bert" or case["task"] != "classify"]
    assert_matches(engine, family_of(model), cases, FLOAT32)


def test_the_files_pooling_type_applies():
    engine = start(FILES / "bert.gguf")
    assert engine.info.tasks[0] == _core.Task.EMBED
    requests = [request_for(INPUTS["bert"][2], task) for task in ("embed", "token_embed")]
    pooled, rows = values_of(engine, requests)
    np.testing.assert_allclose(pooled[0], rows.mean(0), atol=1e-5)


def test_a_decoder_with_a_pooling_type_embeds(tmp_path):
    file = unpack("qwen2", tmp_path)
    rewrite(file, lambda metadata, _: metadata.update({"qwen2.pooling_type": 1}))
    info = start(file).info
    assert (info.tasks[0], info.pooling.modes) == (_core.Task.EMBED, ["mean"])
    rewrite(file, lambda metadata, _: metadata.update({"qwen2.pooling_type": 4}))
    with pytest.raises(CheckpointError, match=r"'qwen2\.pooling_type' is 4"):
        start(file)


def test_a_quantized_roberta_classifies_with_its_labels():
    engine = start(FILES / "roberta-seq.gguf")
    assert engine.info.pooling.labels == ["no", "maybe", "yes"]
    assert engine.info.max_model_len == 42
    (found,) = values_of(engine, [request_for(INPUTS["roberta"][2], "classify")])
    np.testing.assert_allclose(found, cases_on("roberta-seq")[0]["values"][2], atol=FAST_QUANTIZED)


def test_a_classifier_without_its_pooler_is_refused():
    with pytest.raises(CheckpointError, match="whose pooler the converter dropped"):
        start(FILES / "bert-seq.gguf")
