"""What a model or an adapter can be asked for, and what to tell whoever asks for something else."""

from collections.abc import Iterable

from graft import _core
from graft.errors import InvalidRequestError

_WHAT_IT_DOES = {
    "generate": "generates text (/v1/chat/completions, LLM.generate)",
    "embed": "makes embeddings (/v1/embeddings, LLM.embed)",
    "classify": "has a score head (/classify, LLM.classify)",
    "score": "has a score head with one label (/rerank, /score, /classify, LLM.score)",
    "token_embed": "embeds each token (/pooling, LLM.encode)",
    "token_classify": "classifies each token (/pooling, LLM.encode)",
}
_CONVERT = "To embed with a model that was saved for another task, start it with --convert embed."
_REFUSALS = {
    "generate": ("generate", ""),
    "embed": ("make embeddings", _CONVERT),
    "token_embed": ("embed each token", _CONVERT),
    "classify": (
        "classify",
        "Name an adapter with a score head (PEFT's SEQ_CLS), or serve a checkpoint that has one.",
    ),
    "token_classify": (
        "classify each token",
        "Name an adapter with such a head (PEFT's TOKEN_CLS), or serve a checkpoint that has one.",
    ),
    "score": (
        "score pairs",
        "That takes an embedding model, or a score head with one label. To rerank with a language "
        "model, see docs/guides/embeddings.md.",
    ),
}


def task_names(tasks: Iterable[_core.Task]) -> tuple[str, ...]:
    return tuple(task.name.lower() for task in tasks)


def purpose(tasks: tuple[str, ...], num_labels: int) -> str:
    """Ends the sentence "This model ..."."""
    if not tasks:
        return "serves only its adapters"
    return _WHAT_IT_DOES["score" if (tasks[0], num_labels) == ("classify", 1) else tasks[0]]


def refusal(wanted: str, subject: str, its_purpose: str) -> InvalidRequestError:
    verb, remedy = _REFUSALS[wanted]
    message = f"This {subject} cannot {verb}: it {its_purpose}. {remedy}"
    return InvalidRequestError(message.rstrip(), "model")
