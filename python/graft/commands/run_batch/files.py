"""Where a batch comes from and where its results go: files, pipes and URLs."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import httpx

from graft.errors import OptionError

_TIMEOUT_SECONDS = 300


def read_input(name: str) -> bytes:
    with explained("read", name):
        if not _is_url(name):
            return Path(name).expanduser().read_bytes()
        return _checked(httpx.get(name, follow_redirects=True, timeout=_TIMEOUT_SECONDS)).content


def is_pipe(name: str) -> bool:
    return name.startswith(("/dev/", "/proc/")) or Path(name).expanduser().is_fifo()


class Output:
    def __init__(self, name: str, input_name: str, folder: str | None) -> None:
        """`folder` holds the journal if the output is a URL, pipe or device."""
        self._name = name
        self._path = path = Path(name).expanduser()
        if path.is_dir():
            raise OptionError(f"{name} is a folder. Name a file for the output.")
        is_device = name.startswith("/dev/fd/") or name in ("/dev/stdout", "/dev/stderr")
        self._is_file = not (_is_url(name) or is_device or (path.exists() and not path.is_file()))
        if self._is_file:
            self._path = path.resolve()
            if self._path == Path(input_name).expanduser().resolve():
                raise OptionError(f"{name} is the input file. Name another for the output.")
            self.journal_path = Path(f"{self._path}.partial")
        else:
            run = hashlib.sha256(os.fsencode(_shown(input_name) + _shown(name))).hexdigest()
            cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            self.journal_path = Path(
                folder or f"{cache}/graft", f"batch-{run}.partial"
            ).expanduser()

    def add_input_digest(self, data: bytes) -> None:
        """Adds a digest of `data` to the journal's name, since unrelated pipes share a name.

        Does nothing if the output is a regular file or the journal already exists.
        """
        if not self._is_file and not self.journal_path.exists():
            digest = hashlib.sha256(data).hexdigest()[:16]
            self.journal_path = self.journal_path.with_suffix(f".{digest}.partial")

    def write(self, lines: Iterable[bytes]) -> None:
        """Writes the results. A regular file is replaced atomically."""
        with explained("write", self._name):
            if _is_url(self._name):
                self._upload(lines)
                return
            target = Path(f"{self.journal_path}.new") if self._is_file else self._path
            with target.open("wb" if self._is_file else "ab") as file:
                file.writelines(lines)
                if self._is_file:
                    file.flush()
                    os.fsync(file.fileno())
                    target.replace(self._path)

    def _upload(self, lines: Iterable[bytes]) -> None:
        # Upload from a temporary file, because object stores require Content-Length.
        with tempfile.TemporaryFile(dir=self.journal_path.parent) as file:
            file.writelines(lines)
            file.seek(0)
            _checked(httpx.put(self._name, content=file, timeout=_TIMEOUT_SECONDS))


@contextlib.contextmanager
def explained(verb: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(
            f"Cannot {verb} {_shown(name)}: {cause}. Put that right and run again; results so far "
            "are kept."
        ) from error


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise OSError(f"status {response.status_code}")
    return response


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _shown(name: str) -> str:
    """Drops a URL's query, which in a signed URL is secret and differs from run to run."""
    return name.partition("?")[0] if _is_url(name) else name
