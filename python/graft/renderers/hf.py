"""The chat templates of transformers' tokenizers."""

from collections.abc import Mapping, Sequence
from typing import Any


def resolve_chat_template(
    tokenizer: Any,  # noqa: ANN401
    chat_template: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    model_config: object = None,
) -> str | None:
    """The text of the template that the tokenizer would apply, or None if it has none."""
    try:
        source: str = tokenizer.get_chat_template(chat_template, tools=tools)
    except ValueError:
        return None
    return source
