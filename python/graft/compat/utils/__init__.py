from graft.library.async_llm import random_uuid

__all__ = ["random_uuid"]
