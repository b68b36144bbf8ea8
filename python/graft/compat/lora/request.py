from graft.types.lora_request import LoRARequest

__all__ = ["LoRARequest"]
