"""LLM, where vLLM has it."""

from graft.llm import LLM

__all__ = ["LLM"]
