"""get_tokenizer, where vLLM had it."""

from graft.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]
