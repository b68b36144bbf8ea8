"""The options of LLM.classify."""

from dataclasses import dataclass


@dataclass
class PoolingParams:
    use_activation: bool | None = None  # False gives the head's logits in place of probabilities
