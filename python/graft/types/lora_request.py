"""How a call of the Python API names an adapter."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graft.errors import InvalidRequestError, brief

MAX_MIX_MEMBERS = 16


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


@dataclass(frozen=True, init=False)
class LoRAMix:
    """Asks for a weighted sum of adapters, wherever a call takes a LoRARequest.

    `members` maps each LoRARequest to its weight, or lists such pairs.
    """

    members: tuple[tuple[LoRARequest, float], ...]

    def __init__(
        self, members: Mapping[LoRARequest, float] | Iterable[tuple[LoRARequest, float]]
    ) -> None:
        given = members.items() if isinstance(members, Mapping) else members
        pairs = tuple(map(_checked_member, given))
        if not 0 < len(pairs) <= MAX_MIX_MEMBERS:
            raise InvalidRequestError(
                f"A mix must have from 1 to {MAX_MIX_MEMBERS} members, not {len(pairs)}.", "members"
            )
        paths: dict[str, str] = {}
        for request, _ in pairs:
            if paths.setdefault(request.name, request.path) != request.path:
                raise InvalidRequestError(
                    f"Two members are named {brief(request.name)}. Give each its own.", "members"
                )
        object.__setattr__(self, "members", pairs)

    @property
    def name(self) -> str:
        """The mix as the server's `model` field spells it."""
        return "+".join(
            f"{str(weight).replace('+', '')}*{request.name}" for request, weight in self.members
        )


AnyLoRA = LoRARequest | LoRAMix


def _checked_member(pair: object) -> tuple[LoRARequest, float]:
    match pair:
        case (LoRARequest() as request, numbers.Real() as weight) if math.isfinite(weight):
            return request, float(weight)
    raise InvalidRequestError(
        f"A member of a mix is a LoRARequest and a finite weight, not {brief(pair)}.", "members"
    )
