import json
import math

from graft import Logprob
from graft.server.openai.logprobs import LogprobWriter
from graft.server.transport.json_pieces import encode


def test_minus_infinity_is_written_as_a_number(llm):
    writer = LogprobWriter(llm.get_tokenizer(), tokens_as_ids=False)
    position = {70: Logprob(-math.inf, 9), 71: Logprob(0.0, 1), 72: Logprob(-math.inf, 2)}
    for written in (
        writer.for_completion([70], [-math.inf], [position], 0),
        writer.for_chat([position], 3),
        writer.for_prompt([position]),
    ):
        assert encode(written).count("-9999.0") >= 2


def test_tokens_with_like_texts(llm):
    tokenizer = llm.get_tokenizer()
    by_text = {tokenizer.token_text(token): token for token in range(379)}
    bare = next(text for text in by_text if text.isalpha() and f" {text}" in by_text)
    ids = [*tokenizer.encode("🦜", False)[:2], by_text[bare], by_text[f" {bare}"]]
    position = {token: Logprob(value) for token, value in zip(ids, [-4, -1, -2, -3], strict=True)}
    writer = LogprobWriter(tokenizer, tokens_as_ids=False)
    written = json.loads(encode(writer.for_completion(ids[:1], [-4], [position], 0)))
    assert written["token_logprobs"] == [-4]
    assert written["top_logprobs"] == [{"\ufffd": -1, bare: -2, f" {bare}": -3}]
