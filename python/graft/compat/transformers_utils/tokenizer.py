from graft.library.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]
