import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from retrieval import ADAPTER, EMBEDDER, FOLDER, QUERY, SHORT, TEXTS, assert_expected
from support import Server, run_graft, scrape, wait_until, wait_until_idle

from graft.server.pooling.encoding import to_bytes

CUT = {"truncate_prompt_tokens": -1}
EXACT = ["--dtype", "float32"]
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def embedder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        template = ["--chat-template", "{{ messages[0].content }}"]
        server = Server(EMBEDDER, *EXACT, *template, "--lora-modules", f"tuned={ADAPTER}")
    with server:
        yield server


@pytest.fixture(scope="module", params=["reranker", "templated"])
def reranker(request):
    with Server(FOLDER / request.param, *EXACT) as server:
        server.name = request.param
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(server, **body):
    return [item["embedding"] for item in post(server, "/v1/embeddings", **body)["data"]]


def scores(server, **body):
    return [item["score"] for item in post(server, "/score", **body)["data"]]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("default", {}),
        ("query", {"prompt_name": "query"}),
        ("query", {"input_type": "search_query"}),
        ("halved", {"dimensions": 8}),
        ("adapted", {"model": "tuned"}),
    ],
)
def test_embeddings_equal_sentence_transformers(embedder, name, fields):
    assert_expected(embed(embedder, input=TEXTS, **CUT, **fields), name)


def test_the_openai_client_gets_the_same_bits_in_base64(embedder):
    reply = embedder.client.embeddings.create(model="base", input=SHORT)
    assert [item.embedding for item in reply.data] == embed(embedder, input=SHORT)
    assert [(item.index, item.object) for item in reply.data[:2]] == [
        (0, "embedding"),
        (1, "embedding"),
    ]
    lengths = [len(embedder.model.tokenizer.encode(f"the total: {text}")) for text in SHORT]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(lengths)


def test_ids_and_messages_get_no_prompt(embedder):
    ids = post(embedder, "/tokenize", prompt="a")["tokens"]
    (alone,) = embed(embedder, input=ids)
    assert embed(embedder, input=[ids, ids]) == [alone] * 2
    assert embed(embedder, messages=CHAT, add_special_tokens=True) == [alone]
    assert embed(embedder, input=[CHAT, CHAT], add_special_tokens=True) == [alone] * 2
    first, word, last = ids
    long = {"input": [first, word, 30, 31, last], "truncate_prompt_tokens": 3}
    assert embed(embedder, **long) == [alone]
    assert embed(embedder, **long, truncation_side="left") == embed(
        embedder, input=[first, 31, last]
    )


def test_values_do_not_depend_on_the_batch_or_on_the_size_of_the_reply(embedder):
    names = ["base", "tuned", "0.5*tuned"]
    alone = {name: [embed(embedder, model=name, input=text)[0] for text in SHORT] for name in names}
    assert len({str(values) for values in alone.values()}) == len(names)
    with ThreadPoolExecutor(len(names)) as pool:
        together = pool.map(lambda name: embed(embedder, model=name, input=SHORT * 200), names)
    assert list(together) == [alone[name] * 200 for name in names]


def test_token_rows_and_bytes(embedder):
    ids = [[2, 30, 31, 3], [2, 3]]
    body = {"input": ids, "task": "token_embed"}
    rows = [np.array(item["data"]) for item in post(embedder, "/pooling", **body)["data"]]
    assert [one.shape for one in rows] == [(4, 16), (2, 16)]
    form = {"encoding_format": "bytes", "embed_dtype": "float16", "endianness": "big"}
    response = embedder.http.post("/pooling", json=body | form)
    for item, values in zip(json.loads(response.headers["metadata"])["data"], rows, strict=True):
        sent = np.frombuffer(response.content[item["start"] : item["end"]], ">f2")
        assert np.array_equal(sent.reshape(item["shape"]), values.astype(np.float16))
    pooled = post(embedder, "/pooling", input=ids)["data"]
    assert [item["data"] for item in pooled] == embed(embedder, input=ids)


@pytest.mark.parametrize(
    ("dtype", "codes"),  # as torch converts them
    [
        ("bfloat16", "0000 8000 3f80 3f88 3f98 be9a 3b40 3a80 3ffc"),
        ("fp8_e4m3", "00 80 38 38 3a aa 02 00 40"),
        ("fp8_e5m2", "00 80 3c 3c 3d b5 1a 14 40"),
    ],
)
def test_small_floats(dtype, codes):
    values = np.array([0, -0.0, 1, 1.0625, 1.1875, -0.3, 3 * 2**-10, 2**-10, 1.97], np.float32)
    assert to_bytes(values, dtype, "big") == bytes.fromhex(codes)


def test_coheres_embed(embedder):
    kinds = ["float", "base64", "ubinary", "binary"]
    body = {"texts": TEXTS, "input_type": "search_query", "truncate": "END"}
    found = post(embedder, "/v2/embed", **body, embedding_types=kinds)["embeddings"]
    assert_expected(found["float"], "query")
    assert np.frombuffer(base64.b64decode(found["base64"][0]), "<f4").tolist() == found["float"][0]
    assert np.array_equal(
        np.unpackbits(np.uint8(found["ubinary"]), 1), np.array(found["float"]) >= 0
    )
    assert np.array_equal(np.array(found["binary"]) + 128, found["ubinary"])


def test_an_embedder_scores_by_cosine(embedder):
    assert_expected(scores(embedder, queries=QUERY, documents=TEXTS, **CUT), "cosines")
    assert scores(embedder, text_1=SHORT, text_2=SHORT) == pytest.approx([1] * len(SHORT))


def test_scores_equal_sentence_transformers(reranker):
    name = reranker.name
    assert_expected(scores(reranker, queries=QUERY, items=TEXTS, **CUT), name)
    logits = scores(reranker, text_1=QUERY, text_2=TEXTS, use_activation=False, **CUT)
    assert_expected(logits, f"{name}-logits")
    assert_expected(scores(reranker, data_1=TEXTS, data_2=[QUERY] * 5, **CUT), f"{name}-reversed")


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_sorts_the_scores(reranker, path):
    found = scores(reranker, queries=QUERY, documents=TEXTS, **CUT)
    best = sorted(range(len(TEXTS)), key=found.__getitem__, reverse=True)[:4]
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"query": QUERY, "documents": documents, "max_tokens_per_doc": 4096}
    results = post(reranker, path, **body, top_n=4)["results"]
    got = [(one["index"], one["document"]["text"], one["relevance_score"]) for one in results]
    assert got == [(index, TEXTS[index], found[index]) for index in best]
    assert "document" not in post(reranker, path, **body, return_documents=False)["results"][0]


def test_an_instruction_reaches_a_template_and_limits_cut_either_side(reranker):
    pair = {"queries": "the boat ran", "documents": "the river ran"}
    is_same = scores(reranker, **pair, instruction="count") == scores(reranker, **pair)
    assert is_same == (reranker.name == "reranker")
    tokenizer = reranker.model.tokenizer
    cut = {key: tokenizer.decode(tokenizer.encode(text, False)[:2]) for key, text in pair.items()}
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 2}
    assert scores(reranker, **pair, **limits) == scores(reranker, **cut)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": TEXTS}, "length is 40 tokens, but input[4] takes"),
        ("/v1/embeddings", {"input": [[2], [9999]]}, "input[1] holds 9999"),
        ("/v1/embeddings", {"input": [[2], []]}, "input[1] is empty"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "from 1 to 4096"),
        ("/v1/embeddings", {"input": "a", "dimensions": 17}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "b"}, "(query, document)"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ("/v2/embed", {"texts": TEXTS}, "set truncate to END"),
        ("/v2/embed", {"texts": ["a"], "input_type": "image"}, "input_type must be"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "one query for all"),
        ("/score", {"queries": "a"}, "exactly one of documents"),
        ("/rerank", {"query": "a", "documents": TEXTS}, "documents[4]"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "Only text"),
        ("/classify", {"input": "a"}, "cannot classify: it makes embeddings"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate: it makes embeddings"),
        ("/v1/chat/completions", {"messages": CHAT, "model": "tuned"}, "adapter cannot generate"),
    ],
)
def test_bad_requests(embedder, path, body, words):
    response = embedder.http.post(path, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_long_query_is_not_tokenized_for_each_document(reranker):
    body = {"query": "a " * 2**16, "documents": ["b"] * 1024, "truncation_side": "left"}
    refusal = reranker.http.post("/rerank", json=body).json()["error"]["message"]
    is_repeated = reranker.name == "templated"
    assert ("Split the request" if is_repeated else "documents[0] with its query") in refusal


def test_chat_and_the_page_say_what_the_model_is_for(embedder):
    done = run_graft("chat", "--url", embedder.url, NO_PROXY="127.0.0.1")
    assert (done.returncode, "generates no text" in done.stderr) == (1, True)
    status = embedder.http.get("/page/status").json()
    assert not status["generates"]
    assert "/v1/embeddings" in status["purpose"]


def test_a_language_model_says_how_to_embed(server):
    response = server.http.post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400
    assert "--convert embed" in response.json()["error"]["message"]
    assert server.http.get("/v1/models").json()["data"][0]["tasks"] == ["generate"]


def test_inputs_are_counted_and_a_disconnect_aborts_them(embedder):
    def counted(reason):
        return scrape(embedder)("vllm:request_success_total", finished_reason=reason)

    before, tokens = counted("stop"), scrape(embedder)("vllm:prompt_tokens_total")
    usage = post(embedder, "/v1/embeddings", input=SHORT)["usage"]
    assert counted("stop") == before + len(SHORT)
    assert scrape(embedder)("vllm:prompt_tokens_total") == tokens + usage["prompt_tokens"]

    embedder.http.post("/pause", params={"mode": "keep"}).raise_for_status()
    body = json.dumps({"input": SHORT}).encode()
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    with socket.create_connection(embedder.address) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_until(lambda: embedder.http.get("/load").json()["server_load"])
    wait_until(lambda: counted("abort") == len(SHORT))
    embedder.http.post("/resume").raise_for_status()
    wait_until_idle(embedder.engine)
