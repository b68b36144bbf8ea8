"""Adapters as the Python API names them."""

from graft.lora.request import LoRARequest

__all__ = ["LoRARequest"]
