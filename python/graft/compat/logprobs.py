from graft.types.outputs import Logprob

__all__ = ["Logprob"]
