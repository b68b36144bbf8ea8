"""How a call of the Python API names an adapter."""

import os
from dataclasses import dataclass

from graft.errors import InvalidRequestError, brief


@dataclass(frozen=True)
class LoRARequest:
    """Asks for the PEFT adapter in the folder or hub repository `lora_path`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False  # read the files again even if they look unchanged
    is_3d_lora_weight: bool = False  # no effect: the adapter's files show their layout

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise InvalidRequestError(
                f"lora_int_id must be at least 1, not {brief(self.lora_int_id)}.", "lora_int_id"
            )
        if not os.fspath(self.lora_path):
            raise InvalidRequestError("lora_path must name a folder or a hub id.", "lora_path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
