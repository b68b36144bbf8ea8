"""AsyncLLM, where vLLM has it."""

from graft.engine.async_llm_engine import AsyncLLM

__all__ = ["AsyncLLM"]
