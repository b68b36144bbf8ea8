"""Limits on the number, size and sources of a request's images."""

from dataclasses import dataclass
from pathlib import Path

Color = tuple[int, int, int]


class ImageError(Exception):
    """Why one image is refused. The message is a predicate, to follow the name of the field."""


@dataclass(frozen=True)
class ImageLimits:
    max_count: int = 128
    max_bytes: int = 32 * 2**20
    max_pixels: int = 64 * 2**20
    fetch_seconds: float = 10.0
    local_folder: Path | None = None  # absolute, with no links in it
    domains: frozenset[str] = frozenset()  # empty allows all
    allows_private_addresses: bool = False
    background: Color = (255, 255, 255)
    follows_redirects: bool = True

    def check_bytes(self, size_bytes: int) -> None:
        if size_bytes > self.max_bytes:
            raise ImageError(
                f"is larger than {self.max_bytes} bytes. Send a smaller file, or raise "
                "--max-image-bytes."
            )


def host_key(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")
