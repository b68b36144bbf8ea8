"""Logprob, where vLLM has it."""

from graft.outputs import Logprob

__all__ = ["Logprob"]
