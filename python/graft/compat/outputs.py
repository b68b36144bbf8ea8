from graft.types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestStateStats,
    WeightVersionSpan,
)

__all__ = [
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "RequestStateStats",
    "WeightVersionSpan",
]
