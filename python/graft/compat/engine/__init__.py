from . import arg_utils, async_llm_engine

__all__ = ["arg_utils", "async_llm_engine"]
