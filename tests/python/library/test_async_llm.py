import asyncio
import logging

import pytest
from PIL import Image
from support import ADAPTERS, FIXTURES, LLAMA, MODELS, PATIENCE_SECONDS, wait_until_idle

from graft import LLM, AdapterError, EngineStoppedError, InvalidRequestError, SamplingParams
from graft.engine.arg_utils import AsyncEngineArgs
from graft.library.async_llm import AsyncLLMEngine
from graft.types.lora_request import LoRARequest
from graft.types.sampling_params import RequestOutputKind

R8, R64, QV = (
    LoRARequest(name, i, ADAPTERS / name)
    for i, name in enumerate(["llama-r8", "llama-r64", "llama-qv"], 1)
)
SHORT = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(n=500, max_tokens=1000, ignore_eos=True)


def load(**arguments):
    return AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=LLAMA, **arguments))


def run(coroutine):
    """Each call has an event loop of its own, and the engine moves from one to the next."""
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_SECONDS))


async def collect(outputs):
    return [output async for output in outputs]


async def answer(engine, request_id="id", lora=None):
    return (await collect(engine.generate("One", SHORT, request_id, lora)))[-1].outputs


@pytest.fixture(scope="module")
def engine():
    return load(max_num_seqs=2)


@pytest.mark.parametrize("lora", [None, R8])
@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_offline_one(engine, llm, kind, lora):
    params = SamplingParams(
        n=3, seed=1, max_tokens=40, logprobs=1, prompt_logprobs=1, output_kind=kind
    )
    (wanted,) = llm.generate("One", params, lora_request=lora)
    outputs = run(collect(engine.generate("One", params, "id", lora_request=lora)))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {(o.request_id, o.prompt, o.lora_request) for o in outputs} == {("id", "One", lora)}
    if kind != RequestOutputKind.DELTA:
        assert outputs[-1].outputs == wanted.outputs
        assert outputs[-1].prompt_logprobs == wanted.prompt_logprobs
        assert kind == RequestOutputKind.CUMULATIVE or len(outputs) == 1
        return
    assert [o.prompt_logprobs for o in outputs if o.prompt_logprobs] == [wanted.prompt_logprobs]
    for whole in wanted.outputs:
        pieces = [p for output in outputs for p in output.outputs if p.index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [one for piece in pieces for one in piece.logprobs] == whole.logprobs
        assert pieces[-1].finish_reason == whole.finish_reason


@pytest.mark.parametrize("how", ["abort", "close", "cancel"])
def test_a_request_that_is_given_up_frees_the_engine_and_its_id(engine, how):
    async def give_up():
        outputs = engine.generate("a", ENDLESS, "id", R8)
        first = await anext(outputs)
        lengths = [len(sample.token_ids) for sample in first.outputs]
        with pytest.raises(InvalidRequestError, match="still open"):
            await answer(engine)
        if how == "abort":
            await engine.abort(["id", "unknown"])
            last = (await collect(outputs))[-1]
            assert (last.finished, last.outputs[-1].finish_reason) == (True, "abort")
            assert [len(sample.token_ids) for sample in first.outputs] == lengths
        elif how == "close":
            await outputs.aclose()
        else:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(collect(outputs), 0.01)
        wait_until_idle(engine._model.engine)
        assert len((await answer(engine))[0].token_ids) == 8

    run(give_up())


def test_a_request_can_be_aborted_while_it_waits_for_its_adapter(llm):
    engine = load(max_cpu_loras=1, max_num_seqs=1)

    async def main():
        busy = engine.generate("a", ENDLESS, "busy", R8)
        await anext(busy)
        aborted, patient = (asyncio.create_task(answer(engine, i, QV)) for i in "ab")
        await asyncio.sleep(0.01)
        await engine.abort("a")
        assert [(one.text, one.finish_reason) for one in await aborted] == [("", "abort")]
        await busy.aclose()
        assert await patient == llm.generate("One", SHORT, lora_request=QV)[0].outputs

    run(main())


def test_adapters_are_added_pinned_and_removed_by_id(llm, caplog):
    engine = load(max_cpu_loras=1)
    wanted = {one: llm.generate("One", SHORT, lora_request=one)[0].outputs for one in (R8, R64, QV)}

    async def main():
        assert await engine.add_lora(R8)
        assert await engine.pin_lora(1)
        caplog.set_level(logging.INFO, "graft")
        loras = [R64] * 8 + [R8] * 8
        answers = await asyncio.gather(*(answer(engine, i, one) for i, one in enumerate(loras)))
        assert answers == [wanted[lora] for lora in loras]
        assert sum("llama-r64" in message for message in caplog.messages) == 1
        assert await answer(engine, lora=QV) == wanted[QV]
        assert await engine.list_loras() == {1, 3}
        assert await answer(engine, lora=LoRARequest(R8.name, 1, QV.path)) == wanted[QV]
        assert [await engine.remove_lora(i) for i in (1, 1, 9)] == [True, False, False]
        with pytest.raises(AdapterError):
            await engine.add_lora(LoRARequest("bad", 4, LLAMA))
        with pytest.raises(InvalidRequestError, match="add_lora"):
            await engine.pin_lora(4)
        assert await engine.list_loras() == set()

    run(main())


def test_images_reach_the_model_as_they_do_in_a_chat():
    model, picture = MODELS / "qwen3.5", Image.open(FIXTURES / "images/tiny.png")
    llm, engine = LLM(model), AsyncLLMEngine(AsyncEngineArgs(model))
    turns = [{"role": "user", "content": [{"type": "image_pil", "image_pil": picture}]}]
    text = llm.get_tokenizer().apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True
    )
    prompt = {"prompt": text, "multi_modal_data": {"image": picture}}
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    (wanted,) = llm.chat(turns, params)
    assert llm.generate(prompt, params)[0].outputs == wanted.outputs
    assert run(collect(engine.generate(prompt, params, "id")))[-1].outputs == wanted.outputs
    prompt["multi_modal_data"]["image"] = picture.rotate(180)
    assert llm.generate(prompt, params)[0].outputs != wanted.outputs


def test_an_urgent_request_overtakes_the_queue():
    engine = load(max_num_seqs=1, scheduling_policy="priority")

    async def main():
        queue = engine.generate("a", ENDLESS, "queue", priority=1)
        await anext(queue)
        await collect(engine.generate("a", SamplingParams(n=100, max_tokens=1), "urgent"))
        # At one priority, the two would take turns.
        assert sum(one.finished() for one in (await anext(queue)).outputs) < 50

    run(main())


def test_a_bad_request_raises_and_costs_nothing(engine):
    with pytest.raises(ValueError, match="maximum context length"):
        run(collect(engine.generate("a " * 5000, SHORT, "id", R8)))
    with pytest.raises(ValueError, match="must be a SamplingParams"):
        run(collect(engine.generate("a", {"max_tokens": 1}, "id")))
    assert len(run(answer(engine))[0].token_ids) == 8


def test_two_running_loops_cannot_share_an_engine(engine):
    async def main():
        await answer(engine)
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(run, answer(engine))

    run(main())


def test_shutdown_ends_open_requests_and_fails_the_health_check():
    engine = load(max_num_seqs=1)

    async def main():
        await engine.check_health()
        assert await engine.get_tokenizer() is engine.get_tokenizer()
        outputs = engine.generate("a", ENDLESS, "id")
        await anext(outputs)
        engine.shutdown()
        assert (await collect(outputs))[-1].outputs[-1].finish_reason == "abort"
        for call in (engine.check_health(), answer(engine)):
            with pytest.raises(EngineStoppedError):
                await call

    run(main())
    engine.shutdown()
