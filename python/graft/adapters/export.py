"""`graft rebase`: rebases an adapter onto a checkpoint and writes it as a PEFT folder."""

import contextlib
import dataclasses
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from graft import _core
from graft.adapters.loader import rebase_note
from graft.adapters.rebasing import Rebaser
from graft.args.engine import EngineArgs
from graft.checkpoint.layout import COMPANIONS, CONFIG, GGUF_WEIGHTS, WEIGHTS, files_in
from graft.errors import AdapterError, OptionError


def export_rebased_adapter(args: EngineArgs, adapter: str, output: Path) -> str:
    """Returns a note on what was done. An adapter that needs no rebasing is copied unchanged."""
    _check_free(output)
    hub, name = args.hub(), os.fspath(args.model)
    source, model = hub.adapter(adapter), args.fetch_model()
    # The reference backend repacks no weights, and nothing is generated.
    idle = dataclasses.replace(args, dtype="float32", max_model_len=16, max_num_seqs=1)
    engine = _core.Engine(idle.engine_options(model))
    rebasing = Rebaser(engine, hub, args, model).decide(source)
    handle = engine.load_adapter(source, rebasing.scales)
    if rebasing.is_unresolved:
        raise AdapterError(f"{adapter!r} cannot be rebased: {rebasing.reason}.")
    for warning in handle.warnings:
        if "could not be fitted" in warning:
            raise AdapterError(f"{adapter!r} cannot be rebased whole. {warning}")
    with _staged(output) as folder:
        copied = files_in(source, COMPANIONS)
        if rebasing.scales and handle.is_moved:
            served = os.path.abspath(model) if os.path.isdir(os.path.expanduser(name)) else name
            engine.write_moved_adapter(source, rebasing.scales, folder, served)
        else:
            weights = files_in(source, (*WEIGHTS, GGUF_WEIGHTS))
            copied += [*files_in(source, [CONFIG]), weights[0] if weights else source]
        for file in copied:
            target = folder / (file.name if file == source else file.relative_to(source))
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    return rebase_note(handle, rebasing)


def _check_free(output: Path) -> None:
    with _explained(output):
        if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
            raise OptionError(
                f"--output: {output} exists, and graft overwrites nothing. Name a new or empty "
                "folder."
            )


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Yields a hidden folder that is renamed to `output` on success and deleted on failure."""
    target = Path(os.path.realpath(output))
    staging = target.with_name(f".graft-{uuid.uuid4().hex}")
    try:
        with _explained(output):
            staging.mkdir(parents=True)
            yield staging
            staging.rename(target)  # fails if anything has been put there meanwhile
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(
            f"--output: {output} cannot be written: {error.strerror}. Check the path, its "
            "permissions and the free space."
        ) from error
