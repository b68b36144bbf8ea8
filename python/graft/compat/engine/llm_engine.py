from graft.library.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
