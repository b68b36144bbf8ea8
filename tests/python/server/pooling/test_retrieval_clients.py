"""Real clients, used as their manuals show, against what sentence-transformers gives.

Each is imported by its own test, since that takes seconds.
"""

import importlib.metadata

import numpy as np
import openai
import pytest
from retrieval import ADAPTER, EMBEDDER, EXPECTED, FOLDER, QUERY, TEXTS, assert_expected
from support import OFFLINE_CLIENTS, Server

# Vector stores take no empty text, and the last text is too long.
USED = [0, 2, 3]
DOCUMENTS = [TEXTS[index] for index in USED]
CUT = {"extra_body": {"truncate_prompt_tokens": -1}}
KEY = {"api_key": "unused"}


@pytest.fixture(scope="module")
def embedder():
    with Server(EMBEDDER, "--dtype", "float32", "--lora-modules", f"tuned={ADAPTER}") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(FOLDER / "reranker", "--dtype", "float32") as server:
        yield server


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in OFFLINE_CLIENTS.items():
        monkeypatch.setenv(name, value)


def assert_embedded(vectors, name="default"):
    np.testing.assert_allclose(vectors, np.array(EXPECTED[name])[USED], atol=1e-5, rtol=0)


def assert_best_two(found, name):
    """`found` has (text, score) pairs."""
    best = sorted(USED, key=lambda index: -EXPECTED[name][index])[:2]
    assert found == [(TEXTS[i], pytest.approx(EXPECTED[name][i], abs=1e-5)) for i in best]


def test_openai(embedder):
    def embed(**fields):
        return [one.embedding for one in embedder.client.embeddings.create(**fields).data]

    assert_embedded(embed(model="base", input=DOCUMENTS))
    assert_embedded(embed(model="tuned", input=DOCUMENTS, encoding_format="float"), "adapted")
    assert_embedded(embed(model="base", input=DOCUMENTS, dimensions=8), "halved")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        embed(model="base", input=TEXTS)


def test_cohere(embedder, reranker):
    import cohere

    reply = cohere.ClientV2(base_url=embedder.url, **KEY).embed(
        model="base",
        texts=TEXTS,
        input_type="search_query",
        embedding_types=["float"],
        truncate="END",
    )
    assert_expected(reply.embeddings.float_, "query")
    for version in (cohere.Client, cohere.ClientV2):
        client = version(base_url=reranker.url, **KEY)
        results = client.rerank(model="base", query=QUERY, documents=DOCUMENTS, top_n=2).results
        assert_best_two([(DOCUMENTS[r.index], r.relevance_score) for r in results], "reranker")


def test_langchain(embedder, reranker):
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model="base",
        base_url=f"{embedder.url}/v1",
        check_embedding_ctx_length=False,
        model_kwargs=CUT,
        **KEY,
    )
    assert_expected(embeddings.embed_documents(TEXTS), "default")
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    found = store.similarity_search_with_score(QUERY, k=2)
    assert_best_two([(one.page_content, score) for one, score in found], "cosines")

    rerank = CohereRerank(model="base", base_url=reranker.url, cohere_api_key="unused", top_n=2)
    best = rerank.compress_documents(store.as_retriever().invoke(QUERY), QUERY)
    assert_best_two([(d.page_content, d.metadata["relevance_score"]) for d in best], "reranker")


def test_the_ids_that_langchain_sends_by_default_are_refused(embedder, monkeypatch):
    from langchain_openai import OpenAIEmbeddings

    # LiteLLM ships the vocabulary that tiktoken would download.
    copies = "litellm/litellm_core_utils/tokenizers"
    folder = importlib.metadata.distribution("litellm").locate_file(copies)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
    embeddings = OpenAIEmbeddings(model="base", base_url=f"{embedder.url}/v1", **KEY)
    # The id of "a" is within this model's vocabulary, and those of the longer text are not.
    for text in ("a", QUERY):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            embeddings.embed_query(text)


def test_llama_index(embedder, reranker):
    from llama_index.core import VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.postprocessor.cohere_rerank import CohereRerank

    model = OpenAILikeEmbedding(
        model_name="base", api_base=f"{embedder.url}/v1", additional_kwargs=CUT, **KEY
    )
    assert_expected(model.get_text_embedding_batch(TEXTS), "default")
    index = VectorStoreIndex([TextNode(text=text) for text in DOCUMENTS], embed_model=model)
    found = index.as_retriever(similarity_top_k=3).retrieve(QUERY)
    assert_best_two([(node.text, node.score) for node in found[:2]], "cosines")

    rerank = CohereRerank(model="base", base_url=reranker.url, top_n=2, **KEY)
    best = rerank.postprocess_nodes(found, query_str=QUERY)
    assert_best_two([(node.text, node.score) for node in best], "reranker")


@pytest.mark.parametrize(
    ("embeds", "reranks"), [("hosted_vllm", "hosted_vllm"), ("openai", "cohere")]
)
@pytest.mark.filterwarnings("ignore")  # pydantic warns of how LiteLLM uses its own types
def test_litellm(embedder, reranker, embeds, reranks):
    import litellm

    reply = litellm.embedding(f"{embeds}/tuned", DOCUMENTS, api_base=f"{embedder.url}/v1", **KEY)
    assert_embedded([one["embedding"] for one in reply.data], "adapted")
    results = litellm.rerank(
        f"{reranks}/base", QUERY, DOCUMENTS, top_n=2, api_base=reranker.url, **KEY
    ).results
    assert_best_two([(DOCUMENTS[r["index"]], r["relevance_score"]) for r in results], "reranker")
