"""The cases of tests/fixtures/encoders, and a way to put them to an engine."""

import random

import numpy as np
from support import FIXTURES, PATIENCE_SECONDS, edited_copy, read_json

from graft import _core
from graft.args.engine import EngineArgs

ENCODERS = FIXTURES / "encoders"
MODELS = ENCODERS / "models"
ADAPTERS = ENCODERS / "adapters"
INPUTS = read_json(ENCODERS / "expected.json")["inputs"]
CASES = read_json(ENCODERS / "expected.json")["cases"]
# The largest error of a value. They have a deviation of about 1. In float32 only the order of sums
# differs. The fast paths may round to 16 bits, and a quantized model's activations to 8.
FLOAT32 = 1e-4
FAST = 0.02
FAST_QUANTIZED = 0.2


def family_of(model):
    return model.split("-")[0]


def cases_on(model):
    return [case for case in CASES if model in case["models"] and "variant" not in case]


def start(model, **settings):
    options = EngineArgs(model, num_threads=1).engine_options(model)
    for name, value in settings.items():
        setattr(options, name, value)
    return _core.Engine(options)


def with_config(model, changes, folder):
    """A copy of the model with these keys in its config. None removes one."""
    config = read_json(MODELS / model / "config.json") | changes
    kept = {key: value for key, value in config.items() if value is not None}
    return edited_copy(MODELS / model, folder, {"config.json": kept})


def adapter_of(engine, case):
    if "mix" in case:
        return engine.load_mix([_core.MixMember(ADAPTERS / a, w) for a, w in case["mix"].items()])
    return engine.load_adapter(ADAPTERS / case["adapter"]) if "adapter" in case else None


def request_for(one, task, adapter=None):
    request = _core.Request()
    request.prompt_token_ids, request.token_type_ids = one["ids"], one.get("types", [])
    request.task, request.adapter = _core.Task[task.upper()], adapter
    request.pooling.use_activation = False
    return request


def values_of(engine, requests):
    """Submits them at once, and gives each one's [rows, values]."""
    ids, done = engine.submit(requests), {}
    while len(done) < len(ids):
        outputs = engine.poll(PATIENCE_SECONDS)
        assert outputs
        assert [output.error for output in outputs if output.error] == []
        done |= {one.request_id: one.values.reshape(-1, one.num_values_per_row) for one in outputs}
    return [done[request_id] for request_id in ids]


def largest_errors(engine, family, cases):
    """Runs all the cases in one batch. Gives each one's error, by its adapter's name."""
    requests = []
    for case in cases:
        adapter = adapter_of(engine, case)
        requests += [request_for(one, case["task"], adapter) for one in INPUTS[family]]
    found = iter(values_of(engine, requests))
    errors = {}
    for case in cases:
        name = case.get("adapter", "mix" if "mix" in case else "base")
        for wanted in case["values"]:
            rows = next(found)
            rows = rows[[0, len(rows) // 2, -1]] if len(rows) > 1 else rows
            assert rows.shape == np.shape(wanted), name
            errors[name] = float(np.maximum(errors.get(name, 0), np.abs(rows - wanted).max()))
    return errors


def assert_matches(engine, family, cases, tolerance):
    errors = largest_errors(engine, family, cases)
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def random_requests(engine, model, seed, count):
    """Mixed lengths, adapters, heads and tasks."""
    rng = random.Random(seed)
    choices = [(case["task"], adapter_of(engine, case)) for case in cases_on(model)]
    choices += [("embed", adapter) for task, adapter in choices if task == "token_embed"]
    requests = []
    for index in range(count):
        length = rng.choice([1, 2, 15, 16, 17, engine.info.max_model_len, rng.randint(1, 40)])
        one = {"ids": rng.choices(range(64), k=length)}
        if engine.info.pooling.num_token_types > 1:
            one["types"] = sorted(rng.choices([0, 1], k=length))
        requests.append(request_for(one, *choices[index % len(choices)]))
    rng.shuffle(requests)
    return requests


def bits_of(engine, requests):
    return [values.tobytes() for values in values_of(engine, requests)]


def bits_alone(engine, requests):
    return [bits_of(engine, [request])[0] for request in requests]
