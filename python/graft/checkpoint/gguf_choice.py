"""Chooses among the GGUF files of a folder or a repository. Paths are relative to its root."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from graft.base.gguf import SUFFIX, is_gguf
from graft.errors import HubError, NoSuchPathError

_PART = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)
_PROJECTOR = "mmproj"
# Projectors, importance matrices and draft heads are GGUF files too.
_NOT_A_MODEL = re.compile(rf"{_PROJECTOR}|^imatrix|imatrix[^-]*$|^(mtp|eagle3|dflash)-", re.I)
_OTHER_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch_model|consolidated)[^/]*")
_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # llama.cpp's
# A projector is small and suffers most from rounding, so the 16-bit types come first.
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")
_MAX_LISTED = 30


def files_under(folder: Path, depth: int = 2) -> list[str]:
    """Repositories give each split file a subfolder, so those are listed too."""
    found = []
    try:
        for entry in os.scandir(folder):
            if not entry.is_dir():
                found.append(entry.name)
            elif depth > 1:
                found += [f"{entry.name}/{each}" for each in files_under(Path(entry), depth - 1)]
    except OSError:
        pass  # a folder that cannot be listed offers no choices
    return found


def has_other_weights(files: Iterable[str]) -> bool:
    return any(map(_OTHER_WEIGHTS.fullmatch, files))


def models(files: Iterable[str]) -> list[str]:
    """One file for each GGUF model: its first part, if it is split."""
    named = (file for file in files if file.lower().endswith(SUFFIX))
    found = (file for file in named if not _NOT_A_MODEL.search(PurePosixPath(file).name))
    return sorted({parts_of(file)[0] for file in found})


def choose_model(source: str, files: Sequence[str], wanted: str | None) -> str:
    """`wanted` is a type such as Q4_K_M, or a file. A split file is named by its first part."""
    offered = models(files)
    if wanted and wanted.lower().endswith(SUFFIX):
        found = parts_of(wanted)[:1] if wanted in files else []
    elif wanted:
        found = _of_type(offered, wanted)
    else:
        found = next(filter(None, (_of_type(offered, each) for each in _DEFAULT_TYPES)), offered)
    if len(found) == 1:
        return found[0]
    if not offered:
        raise HubError(f"{source!r} has no GGUF file of a model. Check the name.")
    choices = found or offered
    listed = ", ".join(choices[:_MAX_LISTED]) + ", ..." * (len(choices) > _MAX_LISTED)
    cause = "several GGUF files that fit" if found else f"no GGUF file for {wanted!r}"
    raise HubError(
        f"{source!r} has {cause}. Name one of these, as {source}/FILE or {source}:TYPE: {listed}."
    )


def local_file(name: str) -> Path | None:
    """The file meant by FILE, by FOLDER:TYPE, or by a folder with no other weights."""
    path, wanted = os.path.expanduser(name), None
    if is_gguf(Path(path)):
        return Path(parts_of(path)[0])
    if not os.path.exists(path):
        if path.lower().endswith(SUFFIX):
            raise NoSuchPathError(
                f"{name!r}: no such file, and not one on the hub (OWNER/NAME/FILE). Check it."
            )
        path, _, wanted = path.rpartition(":")
    if not os.path.isdir(path):
        return None
    files = files_under(Path(path))
    if not wanted and (has_other_weights(files) or not models(files)):
        return None
    return Path(path, choose_model(path.rstrip("/"), files, wanted))


def can_choose(files: list[str], wanted: str) -> bool:
    try:
        return bool(choose_model("", files, wanted))
    except HubError:
        return False


def parts_of(file: str) -> list[str]:
    if not (part := _PART.fullmatch(file)) or not int(part["count"]):
        return [file]
    count, suffix = part["count"], file[-len(SUFFIX) :]
    return [f"{part['stem']}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1)]


def choose_projector(files: Iterable[str], model: str) -> str | None:
    """The projector in the model's folder, or else in the nearest one above it."""
    projectors = [PurePosixPath(file) for file in sorted(files) if _is_projector(file)]
    for folder in PurePosixPath(model).parents:
        if here := [str(path) for path in projectors if path.parent == folder]:
            return next(filter(None, (_of_type(here, each) for each in _PROJECTOR_TYPES)), here)[0]
    return None


def _is_projector(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return name.endswith(SUFFIX) and _PROJECTOR in name


def _of_type(files: Iterable[str], type_name: str) -> list[str]:
    """The files with this type as a whole word of their names.

    Of variants of one model, such as m-Q4_0.gguf and m-UD-Q4_0.gguf, only the plainest is given.
    """
    word = re.compile(rf"(.*[-._/])?{re.escape(type_name)}[-.].*", re.IGNORECASE)
    leads = {file: match[1] or "" for file in files if (match := word.fullmatch(file))}
    found = sorted(leads, key=len)
    is_one_model = all(lead.startswith(leads[found[0]]) for lead in leads.values())
    return found[:1] if is_one_model else found
