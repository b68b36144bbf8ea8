"""The progress bar of LLM's methods."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graft.runtime.generation import Generation

if TYPE_CHECKING:
    from tqdm import tqdm

# Whether to show a bar, or a factory to call instead of tqdm.
UseTqdm = bool | Callable[..., "tqdm[Any]"]


class Progress:
    def __init__(self, use_tqdm: UseTqdm, total: int) -> None:
        from tqdm.auto import tqdm

        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        hidden: dict[str, Any] = {} if use_tqdm else {"disable": True}
        self._bar = make_bar(total=total, desc="Processed prompts", dynamic_ncols=True, **hidden)
        self._start = time.monotonic()
        self._num_input_tokens = self._num_output_tokens = self._num_done = 0

    def add(self, generation: Generation) -> None:
        self._num_input_tokens += len(generation.prompt.token_ids)
        self._num_output_tokens += sum(choice.num_tokens for choice in generation.choices)
        seconds = time.monotonic() - self._start
        self._bar.postfix = (
            f"tokens/s: {self._num_input_tokens / seconds:.1f} in, "
            f"{self._num_output_tokens / seconds:.1f} out"
        )
        self._bar.update(1)

    def reach(self, num_done: int) -> None:
        if num_done > self._num_done:
            self._bar.update(num_done - self._num_done)
            self._num_done = num_done

    def close(self) -> None:
        self._bar.close()
