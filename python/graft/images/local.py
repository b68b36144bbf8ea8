"""The bytes of data: and file: URLs."""

import base64
import os
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from graft.errors import brief
from graft.images.limits import ImageError, ImageLimits

_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def read_url(url: str, limits: ImageLimits) -> bytes:
    scheme = url[:5].lower()
    if scheme == "data:":
        return _read_data(url, limits)
    if scheme == "file:":
        return _read_file(url, limits)
    raise ImageError(f"must be a data:, http:, https: or file: URL, not {brief(url)}.")


def _read_data(url: str, limits: ImageLimits) -> bytes:
    header, _, payload = url.partition(",")
    for kind in ("video", "audio"):
        if header.lower().startswith(f"data:{kind}/"):
            raise ImageError(f"holds {kind}, which is not supported. Send an image.")
    limits.check_bytes(len(payload) // 2)  # a lower bound, allowing for line breaks
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError("its header does not say so")
        digits = unquote_to_bytes(payload).translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise ImageError(
            f"is not base64 ({error}). Write it as data:image/png;base64,DATA."
        ) from error


def _read_file(url: str, limits: ImageLimits) -> bytes:
    if limits.local_folder is None:
        raise ImageError(
            "is a local file, and no folder is allowed. Send it as a data: URL, or name its "
            "folder with --allowed-local-media-path."
        )
    try:
        parts = urlsplit(url)
        host = "" if parts.netloc == "localhost" else parts.netloc
        path = Path(os.path.realpath(unquote(host + parts.path)))
        # Check this first, so that no error reveals whether a file outside the folder exists.
        # realpath() stops at a symlink loop and leaves later links unresolved, hence the second
        # call.
        if not path.is_relative_to(limits.local_folder) or os.path.realpath(path) != str(path):
            raise ImageError(f"{brief(url)} is outside the folder of --allowed-local-media-path.")
        # A pipe must not block, and a link made since the check must not be followed.
        with open(path, "rb", opener=_open_warily) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ImageError(f"{brief(url)} is not a regular file.")
            return file.read(limits.max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
        raise ImageError(f"{brief(url)} cannot be read: {cause}.") from error


def _open_warily(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
