import asyncio
import json

import numpy as np
import pytest
from retrieval import ADAPTER, EMBEDDER, EXPECTED, FOLDER, QUERY, SHORT, TEXTS, assert_expected
from stub_hub import StubHub
from support import LLAMA, edited_copy, read_json, run_graft

from graft import (
    LLM,
    AsyncLLM,
    EmbeddingRequestOutput,
    EngineArgs,
    InvalidRequestError,
    LoRARequest,
    PoolingParams,
)
from graft.config import PoolerConfig

TUNED = LoRARequest("tuned", 1, ADAPTER)
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


@pytest.fixture(scope="module")
def embedder():
    return LLM(EMBEDDER, dtype="float32")


def vectors(outputs):
    return [output.outputs.embedding for output in outputs]


def test_each_prompt_has_its_own_adapter_and_params(embedder):
    query = PoolingParams(prompt_name="query")
    outputs = embedder.embed(
        [text for text in TEXTS for _ in range(3)],
        pooling_params=[None, query, None] * len(TEXTS),
        lora_request=[None, None, TUNED] * len(TEXTS),
        **CUT,
    )
    assert all(isinstance(output, EmbeddingRequestOutput) for output in outputs)
    for start, name in enumerate(["default", "query", "adapted"]):
        assert_expected(vectors(outputs[start::3]), name)
    assert max(len(output.prompt_token_ids) for output in outputs) == 40


def test_a_refusal_names_the_prompt_in_the_callers_list(embedder):
    with pytest.raises(InvalidRequestError, match=r"prompts\[4\] takes.*truncate_prompt_tokens=-1"):
        embedder.embed(TEXTS, lora_request=[None, TUNED, None, None, TUNED], use_tqdm=False)
    with pytest.raises(InvalidRequestError, match=r"prompts\[1\] is not valid Unicode"):
        embedder.embed(["a", "\ud800"], use_tqdm=False)
    with pytest.raises(InvalidRequestError, match="cannot generate"):
        embedder.generate("a", use_tqdm=False)


def test_encode_gives_arrays(embedder):
    outputs = embedder.encode(TEXTS, tokenization_kwargs={"truncation": True}, use_tqdm=False)
    assert_expected([output.outputs.data for output in outputs], "default")
    (rows,) = embedder.encode({"prompt_token_ids": [2, 30, 3]}, pooling_task="token_embed", **CUT)
    assert rows.outputs.data.shape == (3, 16)


@pytest.mark.parametrize("name", ["reranker", "templated"])
def test_score_classify_and_reward_agree(name):
    llm = LLM(FOLDER / name, dtype="float32")
    outputs = llm.score(QUERY, TEXTS, **CUT)
    assert_expected([output.outputs.score for output in outputs], name)
    if name == "templated":  # where ids say all, since there are no token types
        prompts = [{"prompt_token_ids": output.prompt_token_ids} for output in outputs]
        assert_expected([one.outputs.probs[0] for one in llm.classify(prompts, **CUT)], name)
        assert_expected(
            [one.outputs.data[0] for one in llm.reward(prompts, **CUT)], f"{name}-logits"
        )


def test_score_takes_an_adapter_for_each_pair(embedder):
    loras = [None, TUNED, None, TUNED]
    together = embedder.score(SHORT, SHORT[::-1], lora_request=loras, **CUT)
    for output, query, document, lora in zip(together, SHORT, SHORT[::-1], loras, strict=True):
        a, b = vectors(embedder.embed([query, document], lora_request=lora, **CUT))
        assert output.outputs.score == pytest.approx(np.dot(a, b), abs=1e-6)


def test_the_engines_pool_too(embedder):
    engine = embedder.llm_engine
    engine.add_request("a", TEXTS[0], PoolingParams(), lora_request=TUNED)
    engine.add_request("b", TEXTS[0], PoolingParams())
    engine.abort_request("b")
    (output,) = engine.step()
    assert_expected([output.outputs.data], "adapted", 1)
    assert (output.request_id, engine.has_unfinished_requests()) == ("a", False)

    async def run():
        async def encode(name):
            return [one async for one in llm.encode(TEXTS[0], PoolingParams(), name, TUNED)]

        llm = AsyncLLM(EngineArgs(EMBEDDER, dtype="float32"))
        (done,) = await encode("a")
        await llm.pause_generation(mode="keep")
        waiting = asyncio.create_task(encode("b"))
        await asyncio.sleep(0.05)
        await llm.abort("b")
        (aborted,) = await waiting
        llm.shutdown()
        return done, aborted

    done, aborted = asyncio.run(run())
    assert done.outputs == output.outputs
    assert (aborted.error, aborted.outputs.data.size) == ("abort", 0)


@pytest.mark.parametrize(
    "flags", [{"task": "embed"}, {"convert": "embed"}, {"runner": "pooling"}, {"task": "reward"}]
)
def test_flags_make_a_language_model_pool(flags):
    config = PoolerConfig(pooling_type="MEAN", normalize=False)
    llm = LLM(LLAMA, override_pooler_config=config, **flags)
    (rows,) = llm.encode("A text", PoolingParams(False), pooling_task="token_embed", **CUT)
    np.testing.assert_allclose(
        vectors(llm.embed("A text", **CUT))[0], rows.outputs.data.mean(0), atol=1e-5
    )


@pytest.mark.parametrize("runner", ["generate", "pooling"])
@pytest.mark.parametrize(("convert", "task"), [("classify", "generate"), ("none", "classify")])
def test_the_values_that_version_0_1_ignored_still_start(runner, convert, task):
    llm = LLM(LLAMA, runner=runner, convert=convert, task=task, pooler_config=False)
    only_embeds = (runner, convert) == ("pooling", "none")
    assert llm.model_config.runner_type == ("pooling" if only_embeds else "generate")


def test_a_transformer_in_a_folder_of_its_own(tmp_path):
    modules = read_json(EMBEDDER / "modules.json")
    modules[0]["path"] = "0_Transformer"
    edited_copy(EMBEDDER, tmp_path, {"modules.json": modules, "0_Transformer/README.md": ""})
    for path in [*tmp_path.glob("[ts]*.json"), tmp_path / "config.json", *tmp_path.glob("*.safe*")]:
        path.rename(tmp_path / "0_Transformer" / path.name)
    assert_expected(vectors(LLM(tmp_path, dtype="float32").embed(TEXTS, **CUT)), "default")


def test_a_batch_on_a_downloaded_embedder(tmp_path):
    needed = {str(one.relative_to(EMBEDDER)): one.read_bytes() for one in EMBEDDER.rglob("*.*")}
    copies = [
        "onnx/model.onnx",
        "onnx/config.json",
        "openvino/model.bin",
        "tf_model.h5",
        "vocab.txt",
    ]
    bodies = {
        "/v1/embeddings": {"input": SHORT},
        "/rerank": {"query": QUERY, "documents": SHORT[:1]},
        "/pooling": {"input": "a", "encoding_format": "bytes"},
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies]
    source.write_text("\n".join(lines))
    with StubHub({"open/tiny": {"main": needed | dict.fromkeys(copies, b"never read")}}) as hub:
        words = ["run-batch", "-i", source, "-o", target, "--model", "open/tiny", "--dtype=float32"]
        done = run_graft(*words, **hub.environment(tmp_path))
    assert done.returncode == 0, done.stderr
    assert sorted(hub.downloads) == sorted(needed)
    embedded, ranked, refused = (
        json.loads(one)["response"] for one in target.read_text().splitlines()
    )
    assert_expected([one["embedding"] for one in embedded["body"]["data"]], "default", len(SHORT))
    score = ranked["body"]["results"][0]["relevance_score"]
    assert score == pytest.approx(EXPECTED["cosines"][0], abs=1e-5)
    assert refused["status_code"] == 400
