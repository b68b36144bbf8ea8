from graft.library.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
