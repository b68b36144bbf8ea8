from graft.args.engine import AsyncEngineArgs
from graft.library.async_llm import AsyncLLM, AsyncLLMEngine

__all__ = ["AsyncEngineArgs", "AsyncLLM", "AsyncLLMEngine"]
