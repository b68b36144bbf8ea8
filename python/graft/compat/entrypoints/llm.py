from graft.library.llm import LLM

__all__ = ["LLM"]
