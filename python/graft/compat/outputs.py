from graft.types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestStateStats,
)

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "RequestStateStats",
]
