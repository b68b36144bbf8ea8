"""Lays out the texts of a pooling input with a chat template, where the model was trained so."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.model import Model

if TYPE_CHECKING:
    from graft.text.chat_template import ChatTemplate

_SINGLE, _PAIR = ("user",), ("query", "document")
_PROBES = ("graft-probe-one", "graft-probe-two")


@dataclass(frozen=True)
class InputTemplate:
    template: "ChatTemplate"
    roles: tuple[str, ...]
    variables: Mapping[str, Any]
    # As in vLLM, a template that the user gives leaves special tokens to the tokenizer.
    adds_special_tokens: bool
    takes_parts: bool = False

    @staticmethod
    def for_texts(model: Model) -> "InputTemplate | None":
        if model.saved_template_variables is None:
            return None
        return _checked(model, model.chat_template, _SINGLE, {}, is_given=False)

    @staticmethod
    def for_pairs(
        model: Model, source: str | None, variables: Mapping[str, Any]
    ) -> "InputTemplate | None":
        """`source` is the caller's own. A template that is only for chat is passed over."""
        template = model.chat_template if source is None else model.chat_template.overridden(source)
        is_given = source is not None or model.args.chat_template is not None
        own = template.default_source or ""
        names_roles = all(re.search(f"[\"']{role}[\"']", own) for role in _PAIR)
        if is_given or names_roles or model.saved_template_variables is not None:
            return _checked(model, template, _PAIR, variables, is_given=is_given)
        return None

    def render(self, prompt: str, *texts: str) -> str:
        """sentence-transformers' prompt, if there is one, is the system message."""
        turns = [("system", prompt)] * bool(prompt) + list(zip(self.roles, texts, strict=True))
        messages: list[Json] = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self.takes_parts else text,
            }
            for role, text in turns
        ]
        return self.template.render_verbatim(messages, self.variables)

    def ending(self, model: Model, prompt: str) -> list[int]:
        """The tokens after the last text. The model answers there, so truncation keeps them."""
        texts = [self.render(prompt, *[text] * len(self.roles)) for text in ("0", "1 2 3 4")]
        first, second = model.tokenizer.encode_bare(texts)
        each = zip(reversed(first), reversed(second), strict=False)
        return [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], each)][::-1]


def _checked(
    model: Model,
    template: "ChatTemplate",
    roles: tuple[str, ...],
    variables: Mapping[str, Any],
    *,
    is_given: bool,
) -> InputTemplate:
    saved = {} if is_given else dict(model.saved_template_variables or {})
    if name := saved.pop("chat_template", None):
        template = template.overridden(name)
    probes, failure = _PROBES[: len(roles)], None
    for takes_parts in (False, True):
        found = InputTemplate(template, roles, {**saved, **variables}, is_given, takes_parts)
        try:
            text = found.render("", *probes)
        except InvalidRequestError as error:
            failure = failure or error
        else:
            if all(probe in text for probe in probes) and "{'type'" not in text:
                return found
    raise failure or InvalidRequestError(
        f"The chat template does not print messages with the roles {' and '.join(roles)}. Give "
        "chat_template (--chat-template) one that does.",
        "chat_template",
    )
