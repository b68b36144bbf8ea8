"""Constraints that make tool calls fit their tools' schemas."""

import dataclasses
import json
import re
from collections.abc import Container, Mapping

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.parsers.detection import BY_TEMPLATE
from graft.parsers.reasoning_formats import BODY_START, MESSAGE_FORMATS
from graft.parsers.values import GEMMA_QUOTE
from graft.parsers.xml_calls import allowed_types, referenced
from graft.structured import lark
from graft.structured.call_forms import LLAMA_FORMS, Form, forms_of
from graft.structured.params import StructuredOutputsParams
from graft.structured.schemas import ANNOTATIONS, parts_of, simplified

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = {"type": "any_text"}
_ANNOTATIONS = ANNOTATIONS | {"type"}
# The markers around calls that are written in Python, which no schema can constrain.
_PYTHONIC_MARKERS = {
    "lfm2": ("<|tool_call_start|>[", "<|tool_call_end|>"),
    "olmo3": ("<function_calls>", "</function_calls>"),
}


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


def required_message(parser: str, functions: Mapping[str, Json]) -> StructuredOutputsParams:
    """Constrains the reply to a message that calls one of `functions`, and fits its schema."""
    strict = {name: function | {"strict": True} for name, function in functions.items()}
    return StructuredOutputsParams(**_messages(parser, strict, None), param="tools")


def strict_calls(
    parser: str, functions: Mapping[str, Json], special_tokens: Container[str]
) -> StructuredOutputsParams | None:
    """Allows free text, with calls in the model family's format. None if no tool is strict."""
    if not _has_strict(functions):
        return None
    if parser in MESSAGE_FORMATS:
        return StructuredOutputsParams(**_messages(parser, functions, _ANY_TEXT), param="tools")
    if not (forms := forms_of(parser, special_tokens)):
        raise _never_strict(parser)
    tags = _tags(forms, functions)
    triggered = {"type": "triggered_tags", "triggers": [one.trigger for one in forms], "tags": tags}
    return StructuredOutputsParams(structural_tag={"format": triggered}, param="tools")


def calls_or_answer(
    parser: str,
    functions: Mapping[str, Json],
    special_tokens: Container[str],
    answer: StructuredOutputsParams,
) -> StructuredOutputsParams:
    """Constrains the reply to calls in the model family's format, or to `answer`'s JSON."""
    text = _json({"type": "object"} if answer.json is None else answer.json)
    if parser in MESSAGE_FORMATS:
        fields = _messages(parser, functions, text)
    else:
        call = _call(parser, functions, special_tokens)
        gap = {"type": "optional", "content": _any_of(_text("\n"), _text("; "))}
        fields = {"structural_tag": {"format": _any_of(_repeated(call, gap), text)}}
    # Without forced tokens, a call is tokenized as it would be without the answer's schema.
    return dataclasses.replace(answer, json=None, json_object=None, forces_tokens=False, **fields)


def _call(parser: str, functions: Mapping[str, Json], special_tokens: Container[str]) -> Json:
    forms = forms_of(parser, special_tokens)
    if forms is LLAMA_FORMS:
        return _llama_call(functions)
    if forms:
        return _any_of(*_tags(forms, functions))
    if _has_strict(functions):
        raise _never_strict(parser)
    if parser == BY_TEMPLATE:
        raise InvalidRequestError(
            "response_format cannot be combined with calls that only the checkpoint's "
            'response_template describes. Leave it out, or set tool_choice to "none".',
            "response_format",
        )
    if parser in _PYTHONIC_MARKERS:
        begin, end = _PYTHONIC_MARKERS[parser]
        return _any_of(*(_tag(f"{begin}{name}(", _ANY_TEXT, end) for name in functions))
    return _gemma_call(functions) if parser == "gemma4" else _pythonic_calls(functions)


def _messages(parser: str, functions: Mapping[str, Json], answer: Json | None) -> Json:
    """The fields of a constraint to messages with calls, or to one whose body is `answer`."""
    (form,) = forms_of(parser, ())
    options = [_calls(form, functions)]
    header = form.head.partition(BODY_START)[0] + BODY_START
    headers = [header.replace("NAME", name) for name in functions]
    if answer:
        headers.append(MESSAGE_FORMATS[parser].answer_header)
        options.append(_sequence(_text(headers[-1]), answer))
    return {"structural_tag": {"format": _any_of(*options)}, "headers": tuple(headers)}


def _has_strict(functions: Mapping[str, Json]) -> bool:
    return any(function.get("strict") for function in functions.values())


def _tags(forms: list[Form], functions: Mapping[str, Json]) -> list[Json]:
    tags = []
    for form in forms:
        if form.separator is None:
            tags += [_call_tag(form, form.trigger, *function) for function in functions.items()]
        else:
            tags.append(_tag(form.trigger + form.lead, _calls(form, functions), form.end))
    return tags


def _calls(form: Form, functions: Mapping[str, Json]) -> Json:
    call = _any_of(*(_call_tag(form, "", *function) for function in functions.items()))
    return call if form.separator is None else _repeated(call, _text(form.separator))


def _call_tag(form: Form, trigger: str, name: str, function: Json) -> Json:
    content = _xml_format(function, *form.argument) if form.argument else _json_format(function)
    head, is_numbered, rest = form.head.partition("NUMBER")
    if is_numbered:
        content = _sequence({"type": "regex", "pattern": "[0-9]{1,6}"}, _text(rest), content)
    return _tag(trigger + head.replace("NAME", name), content, form.tail)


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


def _repeated(element: Json, separator: Json) -> Json:
    return _sequence(element, {"type": "star", "content": _sequence(separator, element)})


def _any_of(*elements: Json) -> Json:
    return {"type": "or", "elements": list(elements)}


def _schema(function: Json) -> Json:
    return simplified({**(function.get("parameters") or _NO_ARGUMENTS), "type": "object"})


def _json_format(function: Json) -> Json:
    schema = _schema(function) if function.get("strict") else {"type": "object"}
    return _json(schema)


def _xml_format(function: Json, before: str, after: str) -> Json:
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
        tag = _tag(before.replace("NAME", key), _xml_value(key, value, definitions), after)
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
