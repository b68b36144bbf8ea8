"""The special tokens around one text or a pair, and truncation that keeps them."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["left", "right"]  # the side that is dropped


@dataclass(frozen=True)
class Frame:
    """A sequence is `before`, a text, and `after`. A pair has `between` and a second text too."""

    before: list[int]
    between: list[int]
    after: list[int]
    # The type of each token of a pair of one-token texts. Empty if the model is given no types.
    types: list[int]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def token_types(self, num_first: int, num_second: int) -> list[int]:
        if not any(self.types):
            return []
        types, a = self.types, len(self.before)
        b = a + 1 + len(self.between)
        texts = [types[a]] * num_first, [types[b]] * num_second
        return [*types[:a], *texts[0], *types[a + 1 : b], *texts[1], *types[b + 1 :]]


NO_FRAME = Frame([], [], [], [])


def cut(token_ids: list[int], size: int, side: Side) -> list[int]:
    return token_ids[:size] if side == "right" else token_ids[max(0, len(token_ids) - size) :]


def longest_first(num_first: int, num_second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps, as in the tokenizers library.

    The shorter text keeps up to half of the room, and of equal texts the first is the shorter.
    """
    shorter = min(num_first, num_second, room // 2)
    longer = min(max(num_first, num_second), room - shorter)
    return (longer, shorter) if num_first > num_second else (shorter, longer)
