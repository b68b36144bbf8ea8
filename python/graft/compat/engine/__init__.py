from . import arg_utils, async_llm_engine, llm_engine

__all__ = ["arg_utils", "async_llm_engine", "llm_engine"]
