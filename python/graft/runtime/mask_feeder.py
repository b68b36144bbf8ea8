"""Supplies the engine with token masks for constrained requests."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from graft import _core
from graft.runtime.generation import Generation
from graft.structured.lark import GrammarError

if TYPE_CHECKING:
    from graft.structured.guide import Guide

logger = logging.getLogger(__name__)


class MaskFeeder:
    """Computes each constrained request's next token mask on a thread pool, so no caller blocks.

    The engine samples one token per mask, so a Guide is never used by two threads at once.
    """

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(4, "graft-mask")
        self._guides: dict[int, tuple[Guide, Generation]] = {}

    def add(self, request_id: int, generation: Generation) -> None:
        from graft.structured.guide import Guide  # llguidance is loaded on first use

        assert generation.rules
        self._guides[request_id] = (Guide(generation.rules, generation.reasoning_phase), generation)
        self._threads.submit(self._feed, request_id, ())

    def advance(self, request_id: int, token_ids: Sequence[int]) -> None:
        if token_ids and request_id in self._guides:
            self._threads.submit(self._feed, request_id, token_ids)

    def remove(self, request_id: int) -> None:
        self._guides.pop(request_id, None)

    def _feed(self, request_id: int, token_ids: Sequence[int]) -> None:
        if (found := self._guides.get(request_id)) is None:
            return
        guide, generation = found
        try:
            if generation.error is None:  # otherwise another of its choices has failed
                mask = guide.mask_after(token_ids)
                if not mask:
                    self.remove(request_id)
                self._engine.allow_tokens(request_id, mask)
                return
        except GrammarError as error:
            generation.error_param = guide.rules.param
            generation.error = guide.rules.failure(str(error))
        except Exception as error:  # without its mask the request would wait for ever
            logger.exception("A token mask could not be computed.")
            generation.error = f"A token mask could not be computed: {error}"
        self._engine.abort(request_id)
