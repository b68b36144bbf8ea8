from graft.library.tokenizers import resolve_chat_template

__all__ = ["resolve_chat_template"]
