"""A request together with its resolved model and its loaded images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from graft import _core
from graft.errors import InvalidRequestError
from graft.runtime.prompts import PromptOptions, Truncation
from graft.server.context import Target
from graft.server.openai.decision_protocol import DecisionRequest
from graft.server.openai.protocol import ConversationFields, ModelRequest

MAX_SEQUENCES = 4096
# Tokenizing takes much memory for each character, even of text that is then dropped.
MAX_TEXT_CHARACTERS = 2**22

_Request_co = TypeVar("_Request_co", bound=ModelRequest, covariant=True)
_Request = TypeVar("_Request", bound=ModelRequest)


@dataclass(frozen=True)
class BoundRequest(Generic[_Request_co]):
    target: Target
    request: _Request_co
    id: str
    images: Sequence["_core.Image"] = ()

    @staticmethod
    async def with_images(target: Target, request: _Request, id: str) -> "BoundRequest[_Request]":
        loader = target.model.images
        if isinstance(request, DecisionRequest):
            images = await loader.of_sources_async(request.image_urls())
            return BoundRequest(target, request, id, images)
        if not isinstance(request, ConversationFields) or not request.messages:
            return BoundRequest(target, request, id)
        images = await loader.of_messages_async(request.messages, request.mm_processor_kwargs)
        return BoundRequest(target, request, id, images)

    @property
    def cache_salt(self) -> str:
        """The salt may be long and each prompt gets a copy, so the engine is given its digest."""
        salt = self.request.cache_salt
        return hashlib.sha256(salt.encode()).hexdigest() if salt else ""

    def prompt_options(
        self,
        add_special_tokens: bool,
        truncation: Truncation | None = None,
        num_output_tokens: int = 1,
    ) -> PromptOptions:
        return PromptOptions(
            add_special_tokens, self.cache_salt, truncation, num_output_tokens, MAX_TEXT_CHARACTERS
        )


def check_count(name: str, num_prompts: int) -> None:
    if not 0 < num_prompts <= MAX_SEQUENCES:
        raise InvalidRequestError(
            f"{name} must hold from 1 to {MAX_SEQUENCES} prompts, not {num_prompts}.", name
        )
