"""Pauses and sleep, from the engine up to the Python API."""

import asyncio
import os
from pathlib import Path

import pytest
from support import ADAPTERS, LLAMA, MODELS, PATIENCE_SECONDS, run_graft, wait_until

from graft import (
    LLM,
    AsyncLLM,
    EngineArgs,
    EnginePausedError,
    EngineStoppedError,
    InvalidRequestError,
    LoRARequest,
    SamplingParams,
    _core,
)
from graft.runtime.engine_runs import greedy_request

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=1)
ADAPTER = LoRARequest("a", 1, ADAPTERS / "llama-r8")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("model", ["llama", "qwen3.5-text"])
def test_a_request_that_sleeps_between_tokens_keeps_its_bits(model):
    engine = _core.Engine(EngineArgs(model).engine_options(MODELS / model))

    def generate(between_tokens):
        request = greedy_request(range(5, 45), None, max_tokens=4, ignore_eos=True, logprobs=0)
        request.is_constrained = True  # so that it waits for each token's mask
        (request_id,) = engine.submit([request])
        scores = []
        while len(scores) < 4:
            wait_until(lambda: engine.stats().num_running == 1)
            between_tokens()
            engine.allow_tokens(request_id, b"\xff" * 64)
            (output,) = engine.poll(PATIENCE_SECONDS)
            scores += [(one.token_id, one.logprob) for one in output.logprobs]
        return scores

    def sleep():
        engine.sleep()
        stats = engine.stats()
        assert (stats.num_waiting, stats.num_used_blocks) == (1, 0)
        engine.resume()

    assert generate(sleep) == generate(lambda: None)
    engine.sleep()
    engine.stop()
    with pytest.raises(EngineStoppedError):
        engine.resume()


def test_sleep_returns_the_caches_memory_to_the_system():
    llm = LLM(MODELS / "mistral", kv_cache_memory_bytes="12M")
    prompts = [{"prompt_token_ids": [5 + i] * 500} for i in range(8)]
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    # Two layers, of 8 heads of 16 keys and as many values, at two bytes each.
    written = 8 * 500 * 2 * 8 * 16 * 2 * 2
    before = resident_bytes()
    llm.sleep()
    assert before - resident_bytes() > written / 2


def test_a_sleeping_llm_refuses_to_generate_and_wakes_with_its_adapters():
    llm = LLM(LLAMA, enable_sleep_mode=True)
    (before,) = llm.generate("a b", GREEDY, lora_request=ADAPTER, use_tqdm=False)
    llm.sleep(level=2)
    assert not llm.wake_up(tags=["weights"])
    assert llm.llm_engine.is_sleeping()
    with pytest.raises(EnginePausedError, match="wake_up"):
        llm.generate("a")
    with pytest.raises(InvalidRequestError, match="tags"):
        llm.wake_up(tags=["cache"])
    assert llm.wake_up(tags=["kv_cache"])
    (after,) = llm.generate("a b", GREEDY, lora_request=ADAPTER, use_tqdm=False)
    assert after.outputs == before.outputs
    (span,) = after.outputs[0].weight_versions
    assert (span.version, span.start, span.end) == (after.adapter_version, 0, 3)


def test_an_async_llm_keeps_or_aborts_its_requests():
    async def scenario():
        engine = AsyncLLM(EngineArgs(LLAMA))

        async def finish_reason():
            return (
                [one async for one in engine.generate("a", GREEDY, "id")][-1]
                .outputs[0]
                .finish_reason
            )

        async def kept():
            await engine.pause_generation(mode="keep")
            task = asyncio.create_task(finish_reason())
            assert not (await asyncio.wait([task], timeout=0.05))[0]
            return task

        task = await kept()
        await engine.sleep(mode="keep")
        assert await engine.is_sleeping()
        assert await engine.wake_up()
        assert await task == "length"
        task = await kept()
        await engine.pause_generation()
        assert await task == "abort"
        with pytest.raises(EnginePausedError):
            await finish_reason()
        await engine.resume_generation()
        assert not await engine.is_paused()
        engine.shutdown()

    asyncio.run(scenario())


def test_updates_of_whole_weights_are_refused_by_name(llm):
    with pytest.raises(InvalidRequestError, match=r"update_weights is not supported.* LoRA"):
        llm.update_weights({})
    with pytest.raises(AttributeError, match=r"model_executor.* server mode"):
        llm.llm_engine.model_executor.driver_worker  # noqa: B018


def test_what_trl_imports_from_vllm_exists(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "from vllm import LLM, RequestOutput, SamplingParams\n"
        "from vllm.sampling_params import StructuredOutputsParams\n"
        "from vllm.utils.network_utils import get_ip, get_open_port\n"
        "from vllm.distributed.weight_transfer.nccl_engine import (\n"
        "    NCCLTrainerSendWeightsArgs, NCCLWeightTransferEngine)\n"
        "NCCLWeightTransferEngine.trainer_init({})\n"
    )
    assert "trainer_init is not supported" in run_graft("as-vllm", script).stderr
