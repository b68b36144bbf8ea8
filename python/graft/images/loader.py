"""Fetches, decodes and preprocesses a request's images for the engine."""

import asyncio
import functools
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from graft import _core
from graft.errors import InvalidRequestError, RequestError, brief
from graft.images.limits import ImageError, ImageLimits
from graft.images.local import read_url
from graft.text.messages import image_sources

if TYPE_CHECKING:
    from graft.images.fetch import Fetcher

ProcessorKwargs = Mapping[str, Any] | None
# Each image as it was given, by the name that errors use for it.
_Sources = dict[str, object]

# A decoded image can take hundreds of megabytes, so few are decoded at a time.
_DECODERS = ThreadPoolExecutor(2, "graft-image")


class ImageLoader:
    """Loads a request's images, and raises InvalidRequestError for a bad one.

    The synchronous methods block, and may be called from any thread.
    """

    def __init__(
        self,
        engine: _core.Engine,
        limits: ImageLimits,
        *,
        is_switched_off: bool,
        takes_projector: bool = False,
    ) -> None:
        self._engine = engine
        self._limits = limits
        self._is_switched_off = is_switched_off
        self._takes_projector = takes_projector

    @functools.cached_property
    def tokens(self) -> _core.ImageTokens | None:
        """None if the model takes no images."""
        return self._engine.info.image_tokens

    def of_messages(
        self, messages: object, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[_core.Image]:
        return self._wait(image_sources(messages), mm_processor_kwargs, "messages")

    async def of_messages_async(
        self, messages: object, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[_core.Image]:
        return await self._load(image_sources(messages), mm_processor_kwargs, "messages")

    async def of_sources_async(
        self, sources: _Sources, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[_core.Image]:
        """`sources` are the images of some messages, by the names that errors give them."""
        return await self._load(sources, mm_processor_kwargs, "messages")

    def of_data(
        self, multi_modal_data: object, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[_core.Image]:
        return self._wait(_sources_of(multi_modal_data), mm_processor_kwargs, "multi_modal_data")

    async def of_data_async(
        self, multi_modal_data: object, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[_core.Image]:
        sources = _sources_of(multi_modal_data)
        return await self._load(sources, mm_processor_kwargs, "multi_modal_data")

    def _wait(self, sources: _Sources, kwargs: ProcessorKwargs, param: str) -> list[_core.Image]:
        if not sources:
            return []
        # On another thread, since this one may be running an event loop already, as in a notebook.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, self._load(sources, kwargs, param)).result()

    async def _load(
        self, sources: _Sources, kwargs: ProcessorKwargs, param: str
    ) -> list[_core.Image]:
        if not sources:
            return []
        if problem := self._refusal(len(sources)):
            raise InvalidRequestError(f"{next(iter(sources))} is an image, but {problem}", param)
        settings, loop = _settings_text(kwargs), asyncio.get_running_loop()
        max_model_len = self._engine.info.max_model_len
        images: list[_core.Image] = []
        for where, source in sources.items():
            try:
                if isinstance(source, str) and source[:6].lower().startswith(("http:", "https:")):
                    source = await self._fetcher.fetch(source)
                images.append(
                    await loop.run_in_executor(_DECODERS, self._prepare, source, settings)
                )
            except ImageError as error:
                raise InvalidRequestError(f"{where} {error}", param) from error
            except RequestError as error:
                raise InvalidRequestError(f"{where}: {error}", param) from error
            if (num_tokens := sum(image.num_tokens for image in images)) > max_model_len:
                raise InvalidRequestError(
                    f"This model's maximum context length is {max_model_len} tokens, but the "
                    f"images up to {where} take {num_tokens}. Send fewer or smaller ones.",
                    param,
                )
        return images

    def _refusal(self, count: int) -> str | None:
        if count > self._limits.max_count:
            return (
                f"a prompt may hold at most {self._limits.max_count}, and this one has {count}. "
                "Send fewer, or raise --limit-mm-per-prompt."
            )
        if self._is_switched_off:
            return "--language-model-only left out the vision tower. Send only text."
        if self.tokens:
            return None
        if self._takes_projector:
            return (
                "this GGUF model was loaded without a projector. If it has one, name that file "
                "with --mmproj. Otherwise send only text."
            )
        return "this model has no vision tower. Send only text."

    @functools.cached_property
    def _fetcher(self) -> "Fetcher":
        from graft.images.fetch import Fetcher

        return Fetcher(self._limits)

    def _prepare(self, source: object, settings: str) -> _core.Image:
        from graft.images.decode import decode

        if isinstance(source, str):
            source = read_url(source, self._limits)
        image = decode(source, self._limits)
        return self._engine.prepare_image(image.width, image.height, image.tobytes(), settings)


def _sources_of(data: object) -> _Sources:
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise InvalidRequestError(
            f"multi_modal_data must be like {{'image': image}}, not {brief(data)}.",
            "multi_modal_data",
        )
    for kind, given in data.items():
        if kind != "image" and given is not None and not (isinstance(given, list) and not given):
            raise InvalidRequestError(
                f"multi_modal_data holds {brief(kind)}, which is not supported. Only 'image' is.",
                "multi_modal_data",
            )
    images: Any = data.get("image")
    if images is None:
        return {}
    is_list = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    each: Sequence[object] = images if is_list else [images]
    return {f"multi_modal_data['image'][{i}]": image for i, image in enumerate(each)}


def _settings_text(kwargs: ProcessorKwargs) -> str:
    try:
        return json.dumps({**kwargs}, allow_nan=False) if kwargs else ""
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"mm_processor_kwargs must be an object of plain JSON values, not {brief(kwargs)}.",
            "mm_processor_kwargs",
        ) from error
