"""What `LLM.llm_engine` offers: the model's limits, its tokenizer and its adapters."""

from graft.library.lora_registry import LoRARegistry
from graft.library.model_config import ModelConfig
from graft.library.tokenizers import ModelTokenizer
from graft.library.weight_updates import NoWeightUpdates
from graft.runtime.model import Model
from graft.types.lora_request import LoRARequest


class EngineHandle(NoWeightUpdates):
    def __init__(self, model: Model, loras: LoRARegistry) -> None:
        self.model_config = ModelConfig.of(model)
        self.tokenizer = ModelTokenizer(model)
        self._loras = loras
        self._activity = model.activity

    def is_sleeping(self) -> bool:
        return self._activity.is_paused

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter ahead of its first use."""
        return self._loras.add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self._loras.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter in memory, beyond the budget, until it is removed or replaced."""
        return self._loras.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._loras.ids_in_memory()
