import importlib

import pytest
from support import ADAPTERS, LLAMA, reference_cases, wait_until_idle

from graft import (
    LLM,
    EngineArgs,
    InvalidRequestError,
    LLMEngine,
    LoRARequest,
    RequestOutputKind,
    SamplingParams,
)

CASES = {case["adapter"]: case for case in reference_cases("llama")}
LORAS = {name: LoRARequest(name, i, ADAPTERS / name) for i, name in enumerate(CASES, 1) if name}
ENDLESS = SamplingParams(n=100, max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def one_slot():
    """Has room for one adapter at a time."""
    return LLM(LLAMA, dtype="float32", max_cpu_loras=1)


def add_case(engine, name, request_id=None, **fields):
    params = SamplingParams(temperature=0, max_tokens=len(CASES[name]["greedy"]), **fields)
    prompt = {"prompt_token_ids": CASES[name]["prompt"]}
    return engine.add_request(request_id or str(name), prompt, params, None, LORAS.get(name))


def drain(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        step = engine.step()
        assert step
        for output in step:
            outputs.setdefault(output.request_id, []).append(output)
    return outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_stepping_gives_transformers_tokens_for_more_adapters_than_fit(one_slot, kind):
    engine = one_slot.llm_engine
    assert [add_case(engine, name, output_kind=kind) for name in CASES] == list(map(str, CASES))
    assert engine.get_num_unfinished_requests() == len(CASES)
    outputs = drain(engine)
    for name, case in CASES.items():
        *earlier, last = own = outputs[str(name)]
        assert (last.finished, last.lora_request) == (True, LORAS.get(name))
        assert not any(one.finished for one in earlier)
        assert kind != RequestOutputKind.FINAL_ONLY or not earlier
        pieces = own if kind == RequestOutputKind.DELTA else [last]
        assert [token for one in pieces for token in one.outputs[0].token_ids] == case["greedy"]
    assert engine.step() == []


def test_other_calls_get_room_for_their_adapter_and_leave_open_requests_alone(one_slot):
    engine, (first, second, third, *_) = one_slot.llm_engine, LORAS
    add_case(engine, first)
    add_case(engine, second)
    assert engine.add_lora(LORAS[third])
    assert engine.list_loras() == {LORAS[third].lora_int_id}
    add_case(engine, first, "again")
    engine.add_request("long", "a", ENDLESS)
    one_slot.generate("a", lora_request=LORAS[third], use_tqdm=False)
    engine.abort_request("long")
    last = {key: outputs[-1].outputs[0].token_ids for key, outputs in drain(engine).items()}
    names = {first: first, second: second, "again": first}
    assert last == {key: CASES[name]["greedy"] for key, name in names.items()}


def test_aborted_requests_give_no_more_output_and_free_their_ids(one_slot):
    engine, (first, second, *_) = one_slot.llm_engine, LORAS
    engine.add_request("running", "a", ENDLESS, lora_request=LORAS[first])
    add_case(engine, second, "waiting")
    with pytest.raises(InvalidRequestError, match="still open"):
        engine.add_request("waiting", "a", ENDLESS)
    assert [(one.request_id, one.finished) for one in engine.step()] == [("running", False)]
    engine.abort_request(["running", "waiting", "unknown"])
    assert (engine.has_unfinished_requests(), engine.step()) == (False, [])
    wait_until_idle(one_slot._model.engine)
    add_case(engine, second, "running")
    assert drain(engine)["running"][-1].outputs[0].token_ids == CASES[second]["greedy"]


def test_a_bad_request_raises_or_if_it_had_to_wait_ends_with_an_error(one_slot, caplog):
    engine, (first, second, *_) = one_slot.llm_engine, LORAS
    bad = ("bad", {"prompt_token_ids": [10**6]}, SamplingParams(), None, LORAS[second])
    with pytest.raises(InvalidRequestError, match="out of the vocabulary"):
        engine.add_request(*bad)
    add_case(engine, first)
    engine.add_request(*bad)
    assert [one.outputs[0].finish_reason for one in drain(engine)["bad"]] == ["error"]
    assert "out of the vocabulary" in caplog.text


def test_sleep_aborts_or_keeps_open_requests():
    engine = LLMEngine.from_engine_args(EngineArgs(LLAMA, dtype="float32"))
    engine.add_request("cut", "a", ENDLESS)
    engine.sleep()
    add_case(engine, None)
    (cut,) = engine.step()
    assert (cut.request_id, cut.outputs[-1].finish_reason, engine.step()) == ("cut", "abort", [])
    engine.sleep(mode="keep")
    engine.wake_up()
    assert drain(engine)["None"][-1].outputs[0].token_ids == CASES[None]["greedy"]


@pytest.mark.parametrize("module", ["graft.engine.llm_engine", "graft.v1.engine.llm_engine"])
def test_it_is_where_vllm_has_it(module):
    assert importlib.import_module(module).LLMEngine is LLMEngine
