"""Constraints that make tool calls fit their tools' schemas."""

import dataclasses
import json
import re
from collections.abc import Container, Mapping

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.parsers.values import GEMMA_QUOTE
from graft.parsers.xml_calls import allowed_types, referenced
from graft.structured import lark
from graft.structured.params import StructuredOutputsParams
from graft.structured.schemas import ANNOTATIONS, parts_of, simplified

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = {"type": "any_text"}
_ANNOTATIONS = ANNOTATIONS | {"type"}

# (trigger, text between the trigger and the arguments, closing text). NAME stands for the tool's
# name.
_Form = tuple[str, str, str]
_LLAMA_FORMS = [
    ('{"name":', ' "NAME", "parameters": ', "}"),
    ('{"type": "function"', ', "name": "NAME", "parameters": ', "}"),
    ("<|python_tag|>", '{"name": "NAME", "parameters": ', "}"),
]
_JSON_FORMS = {
    "hermes": [("<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n</tool_call>")],
    "llama3_json": _LLAMA_FORMS,
    "llama4_json": _LLAMA_FORMS,
    "mistral": [("[TOOL_CALLS]", '[{"name": "NAME", "arguments": ', "}]")],
}
_NEWER_MISTRAL_FORMS = [("[TOOL_CALLS]", "NAME[ARGS]", "")]
_XML_FORMS = [
    ("<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>"),
    ("<function=", "NAME>\n", "</function>"),
]


def named_call(function: Json) -> StructuredOutputsParams:
    """Constrains the reply to the arguments of `function`."""
    return StructuredOutputsParams(json=_schema(function), param="tools")


def required_calls(functions: Mapping[str, Json], *, is_single: bool) -> StructuredOutputsParams:
    """Constrains the reply to a JSON list of calls. Each $ref resolves within its own schema."""
    rules = ['start: "[" call "]"' if is_single else 'start: "[" call (", " call)* "]"']
    calls = []
    for index, (name, function) in enumerate(functions.items()):
        head = lark.literal(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "parameters": ')
        calls.append(f'{head} arguments{index} "}}"')
        rules.append(f"arguments{index}: {lark.json_value(_schema(function))}")
    rules.append(f"call: {' | '.join(calls)}")
    return StructuredOutputsParams(grammar="\n".join(rules), param="tools")


def strict_calls(
    parser: str, functions: Mapping[str, Json], special_tokens: Container[str]
) -> StructuredOutputsParams | None:
    """Allows free text, with calls in the model family's format. None if no tool is strict."""
    if not _has_strict(functions):
        return None
    if not (forms := _forms_of(parser, special_tokens)):
        raise _never_strict(parser)
    tags = _tags(forms, functions)
    triggered = {"type": "triggered_tags", "triggers": [form[0] for form in forms], "tags": tags}
    return StructuredOutputsParams(structural_tag={"format": triggered}, param="tools")


def calls_or_answer(
    parser: str,
    functions: Mapping[str, Json],
    special_tokens: Container[str],
    answer: StructuredOutputsParams,
) -> StructuredOutputsParams:
    """Constrains the reply to calls in the model family's format, or to `answer`'s JSON."""
    forms = _forms_of(parser, special_tokens)
    if forms is _LLAMA_FORMS:
        call = _llama_call(functions)
    elif forms:
        call = _any_of(*_tags(forms, functions))
    elif _has_strict(functions):
        raise _never_strict(parser)
    else:
        call = _gemma_call(functions) if parser == "gemma4" else _pythonic_calls(functions)
    gap = {"type": "optional", "content": _any_of(_text("\n"), _text("; "))}
    calls = _sequence(call, {"type": "star", "content": _sequence(gap, call)})
    schema = {"type": "object"} if answer.json is None else answer.json
    either = _any_of(calls, _json(schema))
    # Without forced tokens, a call is tokenized as it would be without the answer's schema.
    return dataclasses.replace(
        answer, json=None, json_object=None, structural_tag={"format": either}, forces_tokens=False
    )


def _has_strict(functions: Mapping[str, Json]) -> bool:
    return any(function.get("strict") for function in functions.values())


def _forms_of(parser: str, special_tokens: Container[str]) -> list[_Form]:
    """The parser's call formats. Empty if no schema can be enforced in its notation."""
    if parser in ("qwen3_coder", "qwen3_xml"):
        return _XML_FORMS
    if parser == "mistral" and "[ARGS]" in special_tokens:
        return _NEWER_MISTRAL_FORMS
    return _JSON_FORMS.get(parser, [])


def _tags(forms: list[_Form], functions: Mapping[str, Json]) -> list[Json]:
    arguments = _xml_format if forms is _XML_FORMS else _json_format
    return [
        _tag(trigger + head.replace("NAME", name), arguments(function), end)
        for trigger, head, end in forms
        for name, function in functions.items()
    ]


def _llama_call(functions: Mapping[str, Json]) -> Json:
    """A Llama call, expressed as a JSON schema.

    llguidance's lexer never backtracks, so a literal prefix would rule out some JSON answers.
    """
    calls = []
    for name, function in functions.items():
        arguments = _json_format(function)["json_schema"]
        for part in parts_of(arguments):
            if str(part.get("$ref")).startswith("#"):
                part["$ref"] = "#/properties/parameters" + part["$ref"][1:]
        members = {"type": {"const": "function"}, "name": {"const": name}, "parameters": arguments}
        schema = {"type": "object", "properties": members, "required": ["name", "parameters"]}
        calls.append(_json(schema | {"additionalProperties": False}))
    return _sequence({"type": "optional", "content": _text("<|python_tag|>")}, _any_of(*calls))


def _gemma_call(functions: Mapping[str, Json]) -> Json:
    string = _tag(GEMMA_QUOTE, _ANY_TEXT, GEMMA_QUOTE)
    arguments = {"type": "star", "content": _any_of({"type": "regex", "pattern": "[^<]"}, string)}
    names = _any_of(*(_text(f"<|tool_call>call:{name}{{") for name in functions))
    return _sequence(names, arguments, _text("<tool_call|>"))


def _pythonic_calls(functions: Mapping[str, Json]) -> Json:
    pattern = rf"({'|'.join(map(re.escape, functions))})\((?s:.*)\)\]"
    calls = _sequence(_text("["), {"type": "regex", "pattern": pattern})
    return _any_of(calls, _sequence(_text("<|python_start|>"), calls, _text("<|python_end|>")))


def _text(text: str) -> Json:
    return {"type": "const_string", "value": text}


def _json(schema: object) -> Json:
    return {"type": "json_schema", "json_schema": schema}


def _tag(begin: str, content: Json, end: str) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def _any_of(*elements: Json) -> Json:
    return {"type": "or", "elements": list(elements)}


def _schema(function: Json) -> Json:
    return simplified({**(function.get("parameters") or _NO_ARGUMENTS), "type": "object"})


def _json_format(function: Json) -> Json:
    schema = _schema(function) if function.get("strict") else {"type": "object"}
    return _json(schema)


def _xml_format(function: Json) -> Json:
    if not function.get("strict"):
        return _ANY_TEXT
    schema = _schema(function)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    definitions: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    plain = {"properties", "required", "additionalProperties", "$schema", *definitions}
    is_listed = isinstance(properties, dict) and isinstance(required, list)
    if not is_listed or schema.keys() - plain - _ANNOTATIONS:
        raise _unenforceable(function["name"])
    elements = [_text("")]
    for key, value in properties.items():
        tag = _tag(f"<parameter={key}>\n", _xml_value(key, value, definitions), "\n</parameter>\n")
        elements.append(tag if key in required else {"type": "optional", "content": tag})
    return _sequence(*elements)


def _xml_value(key: str, schema: object, definitions: Json) -> Json:
    """The format of an XML parameter's value: a string is unquoted, and anything else is JSON."""
    if isinstance(schema, dict) and "string" not in allowed_types(schema, definitions):
        return _json(schema | definitions)
    options = [_resolved(one, definitions) for one in _options(schema, definitions)]
    texts = [one for one in options if "string" in allowed_types(one, definitions)]
    if any(one.keys() <= _ANNOTATIONS for one in texts):
        return _ANY_TEXT
    words = [word for one in texts for word in _choices(one) if isinstance(word, str)]
    if not words:
        raise _unenforceable(key)
    words += ["null"] * ("null" in allowed_types(schema, definitions))
    return _any_of(*map(_text, words))


def _options(schema: object, definitions: Json) -> list[object]:
    schema = _resolved(schema, definitions)
    is_union = schema.keys() - _ANNOTATIONS == {"anyOf"} and isinstance(schema["anyOf"], list)
    return list(schema["anyOf"]) if is_union else [schema]


def _resolved(schema: object, definitions: Json) -> Json:
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
        schema = referenced(definitions, str(schema["$ref"]))
    return schema if isinstance(schema, dict) else {}


def _choices(schema: Json) -> list[object]:
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    return words if isinstance(words, list) else []


def _unenforceable(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"tools: the schema of {brief(name)} cannot be enforced in calls that are written as XML, "
        'where a string is either free or an enum. Leave out strict, or use "required".',
        "tools",
    )


def _never_strict(parser: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"tools: strict cannot be enforced in the calls that the {parser} parser reads. Leave it "
        'out, or set tool_choice to "required".',
        "tools",
    )
