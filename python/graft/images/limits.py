"""What the images of a request may be, and where they may come from."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graft.errors import OptionError, brief
from graft.vllm_variables import whole_number

if TYPE_CHECKING:
    from graft.engine_args import EngineArgs

Color = tuple[int, int, int]
_WHITE = (255, 255, 255)


class ImageError(Exception):
    """Why one image is refused. The text goes on from the name of its field."""


@dataclass(frozen=True)
class ImageLimits:
    max_count: int = 128
    max_bytes: int = 32 * 2**20
    max_pixels: int = 64 * 2**20
    fetch_seconds: float = 10.0
    local_folder: Path | None = None  # absolute, with no links in it
    domains: frozenset[str] = frozenset()  # empty allows all
    allows_private_addresses: bool = False
    background: Color = _WHITE
    follows_redirects: bool = True

    @classmethod
    def from_args(cls, args: "EngineArgs") -> "ImageLimits":
        max_mib = whole_number("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", 0)
        max_pixels = whole_number("VLLM_MAX_IMAGE_PIXELS", 0)
        return cls(
            max_count=image_count(args.limit_mm_per_prompt),
            max_bytes=args.max_image_bytes or max_mib * 2**20 or cls.max_bytes,
            max_pixels=args.max_image_pixels or max_pixels or cls.max_pixels,
            fetch_seconds=_fetch_seconds(args.image_fetch_timeout),
            local_folder=_local_folder(args.allowed_local_media_path),
            domains=frozenset(map(host_key, args.allowed_media_domains or ())),
            allows_private_addresses=bool(args.allow_private_media_addresses),
            background=_background(args.media_io_kwargs),
            follows_redirects=whole_number("VLLM_MEDIA_URL_ALLOW_REDIRECTS", 1) != 0,
        )

    def check_bytes(self, size_bytes: int) -> None:
        if size_bytes > self.max_bytes:
            raise ImageError(
                f"is larger than {self.max_bytes} bytes. Send a smaller file, or raise "
                "--max-image-bytes."
            )


def host_key(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


def image_count(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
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
            return _WHITE
    raise OptionError(
        'media_io_kwargs takes only {"image": {"rgba_background_color": [255, 255, 255]}}, with '
        f"levels from 0 to 255, not {brief(media_io_kwargs)}."
    )
