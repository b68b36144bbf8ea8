"""A request together with the model that it names and the images that it brings."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from graft import _core
from graft.errors import InvalidRequestError
from graft.inputs import Prompt
from graft.prompts import Truncation, make_prompt
from graft.server.context import Target
from graft.server.protocol import Conversation, ModelRequest

MAX_SEQUENCES = 4096
# Tokenizing takes much memory for each character, even of text that is then dropped.
MAX_TEXT_CHARACTERS = 2**22

_Request_co = TypeVar("_Request_co", bound=ModelRequest, covariant=True)
_Request = TypeVar("_Request", bound=ModelRequest)


@dataclass(frozen=True)
class Order(Generic[_Request_co]):
    target: Target
    request: _Request_co
    id: str
    images: Sequence["_core.Image"] = ()

    @staticmethod
    async def with_images(target: Target, request: _Request, id: str) -> "Order[_Request]":
        if not isinstance(request, Conversation) or not request.messages:
            return Order(target, request, id)
        loader = target.model.images
        images = await loader.of_messages_async(request.messages, request.mm_processor_kwargs)
        return Order(target, request, id, images)

    def prompt(
        self,
        source: str | list[int],
        add_special_tokens: bool,
        truncation: Truncation | None = None,
        num_output_tokens: int = 1,
    ) -> Prompt:
        check_length("prompt", source)
        return make_prompt(
            self.target.model,
            source,
            add_special_tokens=add_special_tokens,
            cache_salt=self._salt,
            truncation=truncation,
            num_output_tokens=num_output_tokens,
            images=self.images,
        )

    @functools.cached_property
    def _salt(self) -> str | None:
        """A digest, since the salt may be long and each prompt takes a copy."""
        salt = self.request.cache_salt
        return salt and hashlib.sha256(salt.encode()).hexdigest()


def check_length(name: str, source: str | list[int]) -> None:
    if len(source) > MAX_TEXT_CHARACTERS:
        raise InvalidRequestError(
            f"{name} has a length of {len(source)}. Whatever the maximum context length, it may "
            f"have at most {MAX_TEXT_CHARACTERS} characters or ids. Shorten it.",
            name,
        )


def check_count(name: str, num_prompts: int) -> None:
    if not 0 < num_prompts <= MAX_SEQUENCES:
        raise InvalidRequestError(
            f"{name} must hold from 1 to {MAX_SEQUENCES} prompts, not {num_prompts}.", name
        )
