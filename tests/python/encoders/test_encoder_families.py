"""Tiny encoders with their heads, adapters and formats, against transformers and PEFT."""

import numpy as np
import pytest
from encoder_cases import (
    ADAPTERS,
    CASES,
    ENCODERS,
    FAST,
    FAST_QUANTIZED,
    FLOAT32,
    INPUTS,
    MODELS,
    assert_matches,
    bits_alone,
    bits_of,
    cases_on,
    family_of,
    random_requests,
    request_for,
    start,
    values_of,
    with_config,
)
from support import edited_copy, read_json

from graft import AdapterError, CheckpointError, _core

QUANTIZED = read_json(ENCODERS / "quantized/expected.json")["cases"]
VARIANTS = {case["variant"]: case for case in CASES if "variant" in case}

on_both_paths = pytest.mark.parametrize("dtype", ["float32", "auto"])


@on_both_paths
@pytest.mark.parametrize("model", sorted(path.name for path in MODELS.iterdir()))
def test_a_model_and_its_adapters_match_in_one_batch(model, dtype):
    engine = start(MODELS / model, dtype=dtype)
    tolerance = FLOAT32 if dtype == "float32" else FAST
    assert_matches(engine, family_of(model), cases_on(model), tolerance)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_config_is_honoured(variant, tmp_path):
    case = VARIANTS[variant]
    (model,) = case["models"]
    engine = start(with_config(model, case["config"], tmp_path), dtype="float32")
    assert_matches(engine, family_of(model), [case], FLOAT32)


@on_both_paths
@pytest.mark.parametrize("model", sorted({case["models"][0] for case in QUANTIZED}))
def test_a_quantizers_checkpoint_matches_its_own_dequantization(model, dtype):
    engine = start(ENCODERS / "quantized" / model, dtype=dtype)
    cases = [case for case in QUANTIZED if case["models"] == [model]]
    tolerance = FLOAT32 if dtype == "float32" else FAST_QUANTIZED
    assert_matches(engine, family_of(model), cases, tolerance)


@pytest.mark.parametrize(
    ("quantization", "cosine"),
    [("int8", 0.999), ("fp8", 0.99), ("int4", 0.9), ("bitsandbytes", 0.9)],
)
def test_quantizing_at_load_takes_the_layers_and_leaves_the_embeddings_and_head(
    quantization, cosine
):
    engine = start(MODELS / "bert-tok", quantization=quantization)
    counts = sorted(
        note.split(": ")[1].split()[0] for note in engine.info.notes if "matrices" in note
    )
    assert counts == ["12", "4"]
    wanted = np.ravel(cases_on("bert-tok")[0]["values"][2])
    (rows,) = values_of(engine, [request_for(INPUTS["bert"][2], "token_classify")])
    found = rows[[0, len(rows) // 2, -1]].ravel()
    assert found @ wanted / np.linalg.norm(found) / np.linalg.norm(wanted) > cosine


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("bert", {}),
        ("bert-mlm", {"quantization": "int8"}),
        ("distilbert", {"quantization": "int4"}),
        ("roberta-seq", {"dtype": "float32"}),
        ("mpnet", {}),
        ("modernbert-mlm", {}),
    ],
)
def test_an_input_has_the_same_bits_alone_and_in_any_batch(model, settings):
    engine = start(MODELS / model, **settings)
    alone = bits_alone(engine, random_requests(engine, model, 1, 36))
    for others in ({}, {"num_threads": 3, "max_num_seqs": 5}):
        engine = start(MODELS / model, **settings | others)
        assert bits_of(engine, random_requests(engine, model, 1, 36)) == alone
        assert engine.stats().num_steps < 36


@pytest.mark.parametrize("family", INPUTS)
def test_the_first_token_is_the_same_when_the_last_layer_computes_no_other(family):
    engine = start(MODELS / family, pooler_config='{"pooling_type": "CLS"}')
    first = values_of(engine, [request_for(one, "embed") for one in INPUTS[family]])
    every = values_of(engine, [request_for(one, "token_embed") for one in INPUTS[family]])
    assert [rows[0].tobytes() for rows in first] == [rows[0].tobytes() for rows in every]


@pytest.mark.parametrize(("model", "length"), [("bert", 44), ("roberta", 42), ("mpnet", 140)])
def test_the_longest_input_is_what_the_positions_leave_room_for(model, length):
    assert start(MODELS / model).info.max_model_len == length
    with pytest.raises(CheckpointError, match=f"room for {length} tokens.*--max-model-len"):
        start(MODELS / model, max_model_len=length + 1)


def test_another_tasks_head_is_skipped_with_a_reason():
    notes = start(MODELS / "bert-mlm").info.notes
    assert any("cls.predictions" in note and "only to embed" in note for note in notes)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("bert", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "alibi"}),
        ("roberta", {"position_embedding_type": "relative_key"}),
        ("roberta", {"pad_token_id": -1}),
        ("distilbert", {"n_heads": 5}),
        ("distilbert", {"activation": "mish"}),
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("modernbert", {"classifier_pooling": "max"}),
    ],
)
def test_a_config_that_graft_does_not_compute_is_refused_by_its_key(model, changes, tmp_path):
    with pytest.raises(CheckpointError, match=f"config.json: '{next(iter(changes))}'"):
        start(with_config(model, changes, tmp_path))


@pytest.mark.parametrize(
    ("model", "adapter", "cause"),
    [
        ("bert-tok", "bert-seq", r"pooler\.dense"),
        ("bert-tok", "bert-biases", r"pooler\.dense"),
        ("modernbert", "modernbert-seq", r"head\.dense"),
        ("modernbert", "modernbert-tok", r"head\.dense"),
        ("bert", "roberta-seq", "trained on this model"),
        ("distilbert", "bert-embed", "trained on this model"),
    ],
)
def test_an_adapter_that_needs_what_the_model_lacks_is_refused(model, adapter, cause):
    with pytest.raises(AdapterError, match=cause):
        start(MODELS / model).load_adapter(ADAPTERS / adapter)


def test_an_alora_is_refused(tmp_path):
    config = read_json(ADAPTERS / "bert-sentence/adapter_config.json")
    files = {"adapter_config.json": config | {"alora_invocation_tokens": [5]}}
    with pytest.raises(AdapterError, match="alora_invocation_tokens"):
        start(MODELS / "bert").load_adapter(
            edited_copy(ADAPTERS / "bert-sentence", tmp_path, files)
        )


def test_a_classifier_cannot_be_mixed():
    members = [_core.MixMember(ADAPTERS / name, 0.5) for name in ("bert-embed", "bert-tok")]
    with pytest.raises(AdapterError, match="is a classifier"):
        start(MODELS / "bert").load_mix(members)
