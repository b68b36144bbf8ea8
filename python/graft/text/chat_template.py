"""Renders a conversation into the prompt that transformers' apply_chat_template gives."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from graft import _core
from graft.base import mistral
from graft.base.files import Json, read_optional_json, read_text
from graft.base.gguf import Metadata, is_gguf
from graft.errors import CheckpointError, InvalidRequestError, OptionError, brief
from graft.text.assistant_turns import AssistantTurns
from graft.text.jinja import compile_template
from graft.text.messages import content_text, count_images, developer_as_system, normalize_message
from graft.text.mistral_template import mistral_template
from graft.text.omissions import warn_of_omissions

logger = logging.getLogger(__name__)

_OWN_ARGUMENTS = (
    "messages",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
# Marks where the final message ends. The space shows whether the template trims content.
_END_MARK = "GRAFT_END_OF_FINAL_MESSAGE "
_GGUF_KEY = "tokenizer.chat_template"
_NO_EXTRAS = {"tools": None, "documents": None}
_PROBE_TEXTS = ("graft-probe-one", "graft-probe-two")
_PROBE_CONTENTS = {
    "string": "\n".join(_PROBE_TEXTS),
    "parts": [{"type": "text", "text": text} for text in _PROBE_TEXTS],
    "one part": [{"type": "text", "text": "\n".join(_PROBE_TEXTS)}],
    "image": [{"type": "image"}, {"type": "text", "text": "text"}],
}
# The roles that must surround a message of each role for templates to accept it.
_PROBE_ROLES = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "tool": ("user", "assistant", "tool"),
}


class ChatTemplate:
    """A model's templates by name. "tool_use" serves requests with tools, "default" the rest."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._probes: dict[tuple[str, str, str], str] = {}
        self._assistant_turns: dict[str, AssistantTurns] = {}
        self._takes_later_system: dict[str, bool] = {}

    @property
    def default_source(self) -> str | None:
        return self._sources.get("default")

    @property
    def sources(self) -> dict[str, str]:
        return dict(self._sources)

    @property
    def all_sources(self) -> str:
        return "\n".join(self._sources.values())

    def overridden(self, name_or_source: str) -> "ChatTemplate":
        source = self._sources.get(name_or_source, name_or_source)
        return ChatTemplate({"default": source}, self._special_tokens)

    def takes_later_system_messages(self, *, has_tools: bool) -> bool:
        """Whether a system message within a conversation is printed where it stands."""
        source = self._source(has_tools=has_tools)
        if source not in self._takes_later_system:
            roles = ("system", "user", "assistant", "system", "user", "system")
            marks = [f"graft-probe-{index}" for index in range(len(roles))]
            messages = [{"role": r, "content": m} for r, m in zip(roles, marks, strict=True)]
            try:
                text = self._run(source, messages, True, _NO_EXTRAS)
            except Exception:
                text = ""
            self._takes_later_system[source] = re.findall(r"graft-probe-\d", text) == marks
        return self._takes_later_system[source]

    def render(
        self,
        messages: Sequence[Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        image_tokens: _core.ImageTokens | None = None,
        content_format: str = "auto",
    ) -> str:
        """Renders the prompt, with one image marker for each image part."""
        if content_format not in ("auto", "string", "openai"):
            raise InvalidRequestError(
                "chat_template_content_format must be auto, string or openai, not "
                f"{brief(content_format)}.",
                "chat_template_content_format",
            )
        _check_arguments(messages, add_generation_prompt and continue_final_message, variables)
        source = self._source(has_tools=tools is not None)
        conversation = [normalize_message(m, f"messages[{i}]") for i, m in enumerate(messages)]
        knows_developer = any(f"{quote}developer{quote}" in source for quote in "'\"")
        if not knows_developer and any(m["role"] == "developer" for m in conversation):
            conversation = developer_as_system(conversation)
        for message in conversation:
            if count_images(message["content"]) and image_tokens is None:
                raise InvalidRequestError("This model takes no image_url parts.", "messages")
            if content_format == "auto":
                message["content"] = self._readable_content(source, message, image_tokens)
            elif content_format == "string":
                message["content"] = _string(message["content"], image_tokens)
            else:
                message["content"] = _parts(message["content"])
        if continue_final_message:
            _mark_end(conversation[-1])
        conversation = [self._adapted(source, message) for message in conversation]
        context = {"tools": tools, "documents": documents, **(variables or {})}
        try:
            text = self._run(source, conversation, add_generation_prompt, context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The chat template failed on these messages: {error}", "messages"
            ) from error
        if not text:
            raise InvalidRequestError(
                "The chat template made no text of these messages. Check both.", "messages"
            )
        warn_of_omissions(
            lambda marked, more: self._run(source, marked, add_generation_prompt, context | more),
            conversation,
            tools,
            documents,
        )
        return _cut_at_end_mark(text) if continue_final_message else text

    def render_verbatim(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        """Renders messages as they are. `variables` may set add_generation_prompt."""
        source, opens = self._source(has_tools=False), bool(variables.get("add_generation_prompt"))
        try:
            return self._run(source, messages, opens, {**_NO_EXTRAS, **variables})
        except Exception as error:
            raise InvalidRequestError(
                f"The chat template failed on this input: {error}", "chat_template"
            ) from error

    def _source(self, *, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            others = f", or one of the names {sorted(self._sources)}" if self._sources else ""
            raise InvalidRequestError(
                "This model has no default chat template. Give chat_template (--chat-template) a "
                f"template{others}, or send a plain prompt.",
                "messages",
            )
        return self._sources[name]

    def _run(self, source: str, messages: list[Json], generation_prompt: bool, rest: Json) -> str:
        own = {"messages": messages, "add_generation_prompt": generation_prompt}
        return compile_template(source).render({**self._special_tokens, **rest, **own})

    def _adapted(self, source: str, message: Json) -> Json:
        if source not in self._assistant_turns:
            self._assistant_turns[source] = AssistantTurns(
                lambda messages: self._run(source, messages, False, _NO_EXTRAS)
            )
        is_assistant = message["role"] == "assistant"
        return self._assistant_turns[source].adapted(message) if is_assistant else message

    def _readable_content(
        self, source: str, message: Json, tokens: _core.ImageTokens | None
    ) -> str | list[Json]:
        """The content as it was sent, converted if the template supports only the other form.

        The two forms are a string and a list of parts.
        """
        content: str | list[Json] = message["content"]
        role = message["role"] if message["role"] in _PROBE_ROLES else "user"
        if tokens and count_images(content):
            marks_images = tokens.marker in self._probe(source, "user", "image")
            if marks_images and self._reads(source, "user", "parts"):
                return content
            content = _string(content, tokens)
        if isinstance(content, str) and self._reads(source, role, "string"):
            return content
        if self._reads(source, role, "parts"):
            return _parts(content)
        text = content_text(content)
        if not self._reads(source, role, "string") and self._reads(source, role, "one part"):
            return _parts(text)
        return text

    def _reads(self, source: str, role: str, form: str) -> bool:
        """Whether the template prints the text of content in `form`, rather than its repr."""
        text = self._probe(source, role, form)
        quoted = [f"{quote}{_PROBE_TEXTS[0]}{quote}" for quote in "'\""]
        return all(probe in text for probe in _PROBE_TEXTS) and not any(q in text for q in quoted)

    def _probe(self, source: str, role: str, form: str) -> str:
        """Renders a test message with content in `form`. Empty if the template fails."""
        key = (source, role, form)
        if key not in self._probes:
            messages = [
                {"role": other, "content": _PROBE_CONTENTS[form] if other == role else "text"}
                for other in _PROBE_ROLES[role]
            ]
            try:
                text = self._run(source, messages, False, _NO_EXTRAS)
            except Exception:
                text = ""
            self._probes[key] = text
        return self._probes[key]


def _check_arguments(
    messages: Sequence[Any], opens_and_continues: bool, variables: Mapping[str, Any] | None
) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(
            f"messages must be a list of at least one message, not {brief(messages)}.", "messages"
        )
    if opens_and_continues:
        raise InvalidRequestError(
            "continue_final_message needs add_generation_prompt to be false.",
            "continue_final_message",
        )
    for name in _OWN_ARGUMENTS:
        if name in (variables or {}):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {name}. Pass it as a field of its own.",
                "chat_template_kwargs",
            )


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _string(content: str | list[Json], tokens: _core.ImageTokens | None) -> str:
    """Flattens content. As in vLLM, each image without a marker gets a placeholder line first."""
    text = content_text(content)
    if tokens is None:
        return text
    missing = [tokens.placeholder] * (count_images(content) - text.count(tokens.marker))
    return "\n".join([*missing, text] if text else missing)


def _mark_end(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END_MARK
    elif texts := [part for part in message["content"] if "text" in part]:
        texts[-1]["text"] += _END_MARK


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise InvalidRequestError(
            "continue_final_message cannot work: the chat template drops the final message's text.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def load_chat_template(
    folder: Path, special_tokens: Mapping[str, str], override: str | None = None
) -> ChatTemplate:
    """`folder` may be a GGUF file.

    `override` is a file, the name of a stored template, or a template's text.
    """
    sources = _stored_templates(folder)
    if override is None:
        # A template that does not compile breaks only chat, so just warn: plain prompts still work.
        for name, source in sources.items():
            if problem := _syntax_problem(source):
                logger.warning("%s: chat template %r %s Chat will fail.", folder, name, problem)
        return ChatTemplate(sources, special_tokens)
    path = os.path.expanduser(override)
    source = read_text(Path(path)) if os.path.isfile(path) else sources.get(override, override)
    if "{{" not in source and "{%" not in source:
        raise OptionError(
            f"chat_template: {brief(override)} is neither a template nor a file that holds one. "
            "Check the path."
        )
    if problem := _syntax_problem(source):
        raise OptionError(f"chat_template: {brief(override)} {problem}")
    return ChatTemplate({"default": source}, special_tokens)


def has_chat_template(folder: Path) -> bool:
    return bool(_stored_templates(folder))


def _syntax_problem(source: str) -> str | None:
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja at line {error.lineno}: {str(error.message).rstrip('.')}."
    return None


def _stored_templates(folder: Path) -> dict[str, str]:
    if is_gguf(folder):
        return _gguf_templates(Metadata(folder))
    if mistral.is_vocabulary(folder):
        return {"default": mistral_template(folder)}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if stored := read_optional_json(path).get("chat_template"):
            return _named_templates(stored, path)
    own = mistral.vocabulary_of(folder)
    return {"default": mistral_template(own)} if own else {}


def _gguf_templates(metadata: Metadata) -> dict[str, str]:
    keys = {"default": _GGUF_KEY}
    keys |= {name: f"{_GGUF_KEY}.{name}" for name in metadata.array(f"{_GGUF_KEY}s", str)}
    return {name: source for name, key in keys.items() if (source := metadata.get(key, str))}


def _named_templates(stored: object, path: Path) -> dict[str, str]:
    named = {"default": stored} if isinstance(stored, str) else stored
    if isinstance(stored, list) and all(isinstance(item, dict) for item in stored):
        named = {str(item.get("name")): item.get("template") for item in stored}
    if not isinstance(named, dict) or not all(isinstance(s, str) for s in named.values()):
        raise CheckpointError(
            f"{path}: chat_template must be a string or a list of names and templates, not "
            f"{brief(stored)}. Correct the file."
        )
    return named
