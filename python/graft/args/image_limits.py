"""Turns the image flags, and vLLM's variables for them, into ImageLimits."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graft.base.environment import whole_number
from graft.errors import OptionError, brief
from graft.images.limits import Color, ImageLimits, host_key


def read_image_limits(
    *,
    limit_mm_per_prompt: Mapping[str, Any] | None,
    max_bytes: int | None,
    max_pixels: int | None,
    fetch_seconds: float | None,
    local_path: str | None,
    domains: Sequence[str] | None,
    allows_private_addresses: bool,
    media_io_kwargs: Mapping[str, Any] | None,
) -> ImageLimits:
    """A flag takes precedence over its environment variable."""
    variable_bytes = whole_number("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", 0) * 2**20
    variable_pixels = whole_number("VLLM_MAX_IMAGE_PIXELS", 0)
    return ImageLimits(
        max_count=_image_count(limit_mm_per_prompt),
        max_bytes=max_bytes or variable_bytes or ImageLimits.max_bytes,
        max_pixels=max_pixels or variable_pixels or ImageLimits.max_pixels,
        fetch_seconds=_fetch_seconds(fetch_seconds),
        local_folder=_local_folder(local_path),
        domains=frozenset(map(host_key, domains or ())),
        allows_private_addresses=allows_private_addresses,
        background=_background(media_io_kwargs),
        follows_redirects=whole_number("VLLM_MEDIA_URL_ALLOW_REDIRECTS", 1) != 0,
    )


def _image_count(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
    """The most images in a prompt. vLLM writes {"image": 4} or {"image": {"count": 4}}."""
    given = dict(limit_mm_per_prompt or {})
    count = given.pop("image", {})
    if isinstance(count, Mapping):
        count = count.get("count", ImageLimits.max_count)
    if type(count) is not int or count < 0 or given.keys() - {"video", "audio"}:
        raise OptionError(
            f'limit_mm_per_prompt must be like {{"image": 4}}, not {brief(limit_mm_per_prompt)}.'
        )
    return count


def _fetch_seconds(flag: float | None) -> float:
    name = "VLLM_IMAGE_FETCH_TIMEOUT" if flag is None else "image_fetch_timeout"
    given = os.environ.get(name) or ImageLimits.fetch_seconds if flag is None else flag
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise OptionError(f"{name} must be a positive number of seconds, not {brief(given)}.")
    return seconds


def _local_folder(path: str | None) -> Path | None:
    if not path:
        return None
    folder = Path(os.path.realpath(os.path.expanduser(path)))
    if not folder.is_dir():
        raise OptionError(f"allowed_local_media_path: {brief(path)} is not a folder. Check it.")
    return folder


def _background(media_io_kwargs: Mapping[str, Any] | None) -> Color:
    match (media_io_kwargs or {}).get("image", {}):
        case {"rgba_background_color": [int(red), int(green), int(blue)], **rest} if (
            not rest and all(0 <= level <= 255 for level in (red, green, blue))
        ):
            return red, green, blue
        case {**rest} if not rest:
            return ImageLimits.background
    raise OptionError(
        'media_io_kwargs takes only {"image": {"rgba_background_color": [255, 255, 255]}}, with '
        f"levels from 0 to 255, not {brief(media_io_kwargs)}."
    )
