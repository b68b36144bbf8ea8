"""The engine's arguments, where vLLM has them."""

from graft.engine_args import EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]


class AsyncEngineArgs(EngineArgs):
    """The same fields, under the name that goes with AsyncLLMEngine."""
