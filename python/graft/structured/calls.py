"""Constraints that make tool calls fit their tools' schemas."""

import json
from collections.abc import Callable, Container, Mapping

from graft.errors import InvalidRequestError, brief
from graft.files import Json
from graft.parsers.xml_calls import allowed_types, referenced
from graft.structured import lark
from graft.structured.params import StructuredOutputsParams

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}

# What starts a call, what follows up to the arguments with NAME for the tool's, and what ends it.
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
    """The answer is the arguments alone."""
    return StructuredOutputsParams(json=_schema(function), param="tools")


def required_calls(functions: Mapping[str, Json], *, is_single: bool) -> StructuredOutputsParams:
    """The answer is a JSON list of calls. Each schema stays the root of its own references."""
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
    """The answer is free text, with calls in the family's own form. None if no tool is strict."""
    if not any(function.get("strict") for function in functions.values()):
        return None
    forms: list[_Form]
    content: Callable[[Json], Json] = _json_format
    if parser in ("qwen3_coder", "qwen3_xml"):
        forms, content = _XML_FORMS, _xml_format
    elif parser == "mistral" and "[ARGS]" in special_tokens:
        forms = _NEWER_MISTRAL_FORMS
    elif not (forms := _JSON_FORMS.get(parser, [])):
        raise InvalidRequestError(
            f"tools: strict cannot be enforced in the calls that the {parser} parser reads. Leave "
            'it out, or set tool_choice to "required".',
            "tools",
        )
    tags = [
        {"begin": trigger + head.replace("NAME", name), "content": content(function), "end": end}
        for trigger, head, end in forms
        for name, function in functions.items()
    ]
    triggered = {"type": "triggered_tags", "triggers": [form[0] for form in forms], "tags": tags}
    return StructuredOutputsParams(structural_tag={"format": triggered}, param="tools")


def _schema(function: Json) -> Json:
    return {**(function.get("parameters") or _NO_ARGUMENTS), "type": "object"}


def _json_format(function: Json) -> Json:
    schema = _schema(function) if function.get("strict") else {"type": "object"}
    return {"type": "json_schema", "json_schema": schema}


def _xml_format(function: Json) -> Json:
    if not function.get("strict"):
        return {"type": "any_text"}
    schema = _schema(function)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    definitions: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    plain = {"properties", "required", "additionalProperties", "$schema", *definitions}
    is_listed = isinstance(properties, dict) and isinstance(required, list)
    if not is_listed or schema.keys() - plain - _ANNOTATIONS:
        raise _unenforceable(function["name"])
    elements: list[Json] = [{"type": "const_string", "value": ""}]
    for key, value in properties.items():
        content = _xml_value(key, value, definitions)
        tag = {"type": "tag", "begin": f"<parameter={key}>\n", "content": content}
        tag["end"] = "\n</parameter>\n"
        elements.append(tag if key in required else {"type": "optional", "content": tag})
    return {"type": "sequence", "elements": elements}


def _xml_value(key: str, schema: object, definitions: Json) -> Json:
    """A string stands there bare, and any other value as JSON."""
    if isinstance(schema, dict) and "string" not in allowed_types(schema, definitions):
        return {"type": "json_schema", "json_schema": schema | definitions}
    options = [_resolved(one, definitions) for one in _options(schema, definitions)]
    texts = [one for one in options if "string" in allowed_types(one, definitions)]
    if any(one.keys() <= _ANNOTATIONS for one in texts):
        return {"type": "any_text"}
    words = [word for one in texts for word in _choices(one) if isinstance(word, str)]
    if not words:
        raise _unenforceable(key)
    words += ["null"] * ("null" in allowed_types(schema, definitions))
    return {"type": "or", "elements": [{"type": "const_string", "value": word} for word in words]}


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
