"""Whole encoders on two ranks, on the simulated GPU and under the work counter."""

import os
import sys

import pytest
from encoder_cases import FAST, MODELS, bits_of, random_requests, start
from engine.gpu.simulator import needs_simulator, run_script

from graft import _core

ON_GPU = """
import json, sys
from encoder_cases import *

model = sys.argv[1]
engine = start(MODELS / model, device="cuda")
errors = largest_errors(engine, family_of(model), cases_on(model))
requests = random_requests(engine, model, 2, 8)
print(json.dumps([errors, bits_of(engine, requests) == bits_alone(engine, requests)]))
"""


@pytest.mark.parametrize("model", ["bert", "mpnet", "modernbert-mlm"])
def test_two_ranks_give_the_bits_of_one(model, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader")
    engines = [start(MODELS / model, tensor_parallel_size=count) for count in (1, 2)]
    one, two = (bits_of(engine, random_requests(engine, model, 3, 24)) for engine in engines)
    assert one == two


@needs_simulator
@pytest.mark.parametrize("model", ["bert", "mpnet", "modernbert-mlm"])
def test_a_gpu_matches_transformers_and_keeps_its_bits_in_any_batch(model):
    errors, is_invariant = run_script(ON_GPU, model, PYTHONPATH=os.pathsep.join(sys.path))
    assert max(errors.values()) < FAST, errors
    assert is_invariant


def test_the_work_of_a_token_is_counted():
    options = _core.EngineOptions()
    options.model, options.dtype = MODELS / "modernbert", "float32"
    (work,) = _core.count_work(options, []).sampled
    assert work.float32 == 2 * 7 * 32 * 32  # two layers, each with matrices of seven squares
    found = [(layers.window, layers.multiply_adds, layers.cache_bytes) for layers in work.attention]
    assert found == [(None, 64, 0), (11, 64, 0)]
