"""The tiny models write noise, so whatever shape their output has comes from the constraint."""

import gc
import json
import re
import weakref

import jsonschema
import pytest
from support import TOKENIZERS, read_json, tokenizer_folder, wait_until, wait_until_idle

from graft import InvalidRequestError, SamplingParams
from graft.structured import compiler, guide
from graft.structured.params import MAX_CONSTRAINT_CHARACTERS
from graft.text.tokenizer import Tokenizer
from graft.types.sampling_params import GuidedDecodingParams, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "żółw", None]}},
}
SQL = """
    root ::= statement   # as in vLLM's manual, indented
    statement ::= "SELECT " column " from " Table_1
    column ::= "a"
             | "b"
    Table_1 ::= [x-z]+
"""
CALL = {"begin": "<f=a>", "schema": {"enum": [1, 2]}, "end": "</f>"}


def samples(llm, n=8, **fields):
    kinds = {k: fields.pop(k) for k in list(fields) if k in StructuredOutputsParams.__match_args__}
    params = {"max_tokens": 400, "seed": 1, "structured_outputs": StructuredOutputsParams(**kinds)}
    return llm.generate("a", SamplingParams(n=n, **params | fields), use_tqdm=False)[0].outputs


def compiled(tokenizer, **kinds):
    size = len(tokenizer.vocabulary())
    constraint = StructuredOutputsParams(**kinds).constraint
    future = compiler.compile_constraint(constraint, tokenizer, size, [tokenizer.eos_token_id])
    assert not isinstance(future.result(), str), future.result()
    return future.result().deep_copy()


def accepts(tokenizer, text, **kinds):
    matcher = compiled(tokenizer, **kinds)
    return matcher.consume_tokens(tokenizer.encode_within_text(text)) and matcher.is_accepting()


def test_a_constraint_that_was_evicted_needs_no_second_trial(llm, monkeypatch):
    tokenizer, tried, trials = llm.get_tokenizer(), compiler.trial.compile_in_subprocess, []
    monkeypatch.setattr(
        compiler.trial,
        "compile_in_subprocess",
        lambda *how: trials.append(how) or tried(*how),
    )
    for _ in range(2):
        for kinds in ({"regex": "x{5}y"}, {"grammar": 'root ::= "xxxxx" [y]'}):
            constraint = StructuredOutputsParams(**kinds).constraint
            matcher = compiler.compile_constraint(constraint, tokenizer, 384, [383]).result()
            assert matcher.deep_copy().consume_tokens(tokenizer.encode("xxxxxy", False))
        for number in range(compiler._NUM_KEPT):
            other = StructuredOutputsParams(choice=[str(number)]).constraint
            compiler.compile_constraint(other, tokenizer, 384, [383])
    assert len(trials) == 2


def test_json_meets_its_schema(llm):
    outputs = samples(llm, json=PERSON)
    assert len({output.text for output in outputs}) == 8
    for output in outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), PERSON)


@pytest.mark.parametrize(
    ("kinds", "pattern"),
    [
        ({"regex": r"\d{3}/[é😀]{2}"}, "[0-9]{3}/[é😀]{2}"),
        ({"choice": ["a", "a b", 'c"\n', ""]}, 'a|a b|c"\n|'),
        ({"choice": ["<|eot_id|>"]}, r"<\|eot_id\|>"),
        ({"grammar": '  ?start: "(" item ")"\n  item: "x" | "y"'}, r"\([xy]\)"),
        (
            {"json": {"const": {"a": [1, 2]}}, "disable_any_whitespace": True},
            r'\{"a": \[1, 2\]\}',
        ),
        (
            {
                "json": '{"type": "object", "allOf": [{"properties": {}}]}',
                "disable_additional_properties": True,
            },
            r"\{\s{0,64}\}",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_kind_of_constraint(llm, kinds, pattern):
    for output in samples(llm, **kinds):
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def tag(**tree):
    return {"structural_tag": {"format": tree}}


def text_tag(begin, end):
    return {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": end}


@pytest.mark.parametrize(
    ("kinds", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1]}', "{}"], ["[1]", "{" + " " * 65 + "}"]),
        ({"json": {"properties": {"a": {}}}}, ['{"a": 1}'], ['{"a": 1, "b": 2}']),
        ({"json": {"properties": {"a": {}}, "required": ["b"]}}, ['{"a": 1, "b": 2}'], ["{}"]),
        (
            {"json": {"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}},
            ['{"b": 2}'],
            ["{}"],
        ),
        ({"grammar": SQL}, ["SELECT b from xz"], ["SELECT c from x", "SELECT a from "]),
        ({"grammar": "\ufeff" + SQL.replace("\n", "\r\n")}, ["SELECT a from y"], [""]),
        ({"grammar": SQL.replace("\n", "\r")}, ["SELECT a from y"], [""]),
        ({"grammar": 'root ::= start "s"\nstart ::= [a-z]+'}, ["cats"], ["cat"]),
        ({"grammar": r'root ::= "\u00e9#" [\u0041\-\]] .'}, ["é#A\n", "é#-x", "é#]x"], ["é#Bx"]),
        ({"grammar": 'root ::= "[" root{0,2} "]"'}, ["[[][[]]]"], ["[[][][]]"]),
        (
            {"structural_tag": {"structures": [CALL], "triggers": ["<f="]}},
            ["", "so <f=a>1</f> and <f=a>2</f>."],
            ["<f=a>3</f>", "x <f=b>", "<f=a>1"],
        ),
        (
            tag(type="sequence", elements=[text_tag("<t>", "</t>"), {"type": "any_text"}]),
            ["<t>a\n</t>b", "<t></t>"],
            ["a<t></t>", "<t>a"],
        ),
        (
            tag(type="tags_with_separator", tags=[text_tag("(", ")")], separator=","),
            ["", "(a),(b)"],
            ["(a)(b)"],
        ),
        (
            tag(
                type="triggered_tags",
                triggers=["<|start_header_id|>"],
                tags=[text_tag("<|start_header_id|>a", "!<|end_header_id|>")],
                at_least_one=True,
            ),
            ["<|start_header_id|>a!b!<|end_header_id|>c"],
            [
                "c",
                "<|start_header_id|>b!<|end_header_id|>",
                "<|start_header_id|>a<|end_header_id|>",
            ],
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_a_grammar_accepts(llm, kinds, good, bad):
    verdicts = {text: accepts(llm.get_tokenizer(), text, **kinds) for text in good + bad}
    assert verdicts == dict.fromkeys(good, True) | dict.fromkeys(bad, False)


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "has regex and choice"),
        ({"choice": []}, "a list of strings"),
        ({"regex": "a" * (MAX_CONSTRAINT_CHARACTERS + 1)}, "the most allowed"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": chain(6000)}, "too deep"),  # would overflow llguidance's stack
        ({"grammar": f"start: <[381]> <|eot_id|> %json {json.dumps(chain(6000))}"}, "too deep"),
        ({"grammar": 'root ::= ("a"'}, "not valid GBNF"),
        ({"grammar": "root ::= a"}, "no rule named 'a'"),
        ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, '"not"'),
        ({"structural_tag": {"structures": [CALL], "triggers": ["["]}}, "none of the triggers"),
        (tag(type="any_text", excludes=["a"]), "excludes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_enforced_is_refused(llm, kinds, words):
    with pytest.raises(InvalidRequestError, match=re.escape(words)) as raised:
        samples(llm, **kinds)
    assert raised.value.param == "structured_outputs"
    assert len(str(raised.value)) < 600


def test_a_constrained_request_equals_itself_alone(llm):
    def constrained(seed, **kinds):
        structure = GuidedDecodingParams(**kinds) if kinds else None
        return SamplingParams(guided_decoding=structure, seed=seed, max_tokens=40, logprobs=2)

    kinds = [{"json": PERSON}, {}, {"regex": "[a-z ]+"}, {"grammar": SQL}]
    params = [constrained(seed, **kinds[seed % 4]) for seed in range(12)]
    together = llm.generate(["a"] * 12, params, use_tqdm=False)
    for one, output in zip(params, together, strict=True):
        assert llm.generate("a", one, use_tqdm=False)[0].outputs == output.outputs


def test_min_tokens_holds_only_while_the_grammar_can_go_on(llm):
    eager = {"logit_bias": {383: 100}, "min_tokens": 4}
    assert {len(one.token_ids) for one in samples(llm, regex="[a-z]+", **eager)} == {5}
    assert {one.text for one in samples(llm, choice=["a"], **eager)} == {"a"}


def test_ignore_eos_adds_no_text_after_the_end(llm):
    (output,) = samples(llm, 1, choice=["a"], ignore_eos=True, max_tokens=6)
    assert (output.text, len(output.token_ids)) == ("a", 6)


def test_a_stop_token_may_end_a_complete_answer(llm):
    (output,) = samples(llm, 1, regex="7{2,}", stop_token_ids=[381], logit_bias={381: 100})
    assert (output.text, output.stop_reason) == ("77", 381)


def test_a_dead_end_or_a_slow_mask_fails_only_its_request(llm, monkeypatch):
    assert {one.finish_reason for one in samples(llm, choice=["7"], bad_words=["7"])} == {"error"}
    with monkeypatch.context() as patch:
        patch.setattr(guide, "_MAX_MASK_SECONDS", -1)
        assert {one.finish_reason for one in samples(llm, choice=["7"])} == {"error"}
    assert {one.text for one in samples(llm, choice=["7"])} == {"7"}
    wait_until_idle(llm._model.engine)


@pytest.mark.parametrize("name", ["json-llama", "spm-mistral", "spm-unigram"])
def test_forced_text_gains_no_space_and_its_grammar_dies_with_the_tokenizer(name, tmp_path):
    case = read_json(TOKENIZERS / "expected-ids.json")[name]
    tokenizer, text = Tokenizer(tokenizer_folder(case, tmp_path)), "mill and the mill"
    matcher, written = compiled(tokenizer, choice=[text]), b""
    while not matcher.is_stopped():
        token_id = matcher.compute_logit_bias().index(200)
        assert matcher.consume_token(token_id)
        written += tokenizer.token_bytes(token_id)
    assert written.decode() == text
    alive = weakref.ref(tokenizer)
    del tokenizer
    wait_until(lambda: gc.collect() >= 0 and alive() is None)  # the compiling thread lets go last
