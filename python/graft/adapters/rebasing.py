"""Decides whether an adapter must be rebased onto the served checkpoint's channel scales."""

import os
from dataclasses import dataclass
from pathlib import Path

from graft import _core
from graft.adapters.scales import ScaleCache
from graft.args.engine import EngineArgs
from graft.base.files import Json, read_json
from graft.checkpoint.hub import Hub, is_hub_id
from graft.checkpoint.layout import CONFIG
from graft.checkpoint.redirects import redirected
from graft.errors import (
    CheckpointError,
    GatedError,
    HubError,
    NoSuchPathError,
    OfflineError,
    OptionError,
)


@dataclass(frozen=True)
class Rebasing:
    """The channel scales to rebase an adapter with, or the reason why it is not rebased."""

    scales: _core.ChannelScales | None = None
    reason: str = ""
    is_unresolved: bool = False  # the adapter may need rebasing, but cannot be rebased


class Rebaser:
    def __init__(self, engine: _core.Engine, hub: Hub, args: EngineArgs, folder: Path) -> None:
        self._info = engine.info
        self._cache = ScaleCache(engine, hub)
        self._served_name = os.fspath(args.model)
        self._served_folder = folder
        self._is_off = args.lora_rebase == "off"
        self._original = os.fspath(args.lora_base_model or "")
        is_usable = _local_folder(self._original) or is_hub_id(self._original)
        if self._original and not is_usable and not self._is_off and self._info.may_be_rescaled:
            raise OptionError(
                f"--lora-base-model: {self._original!r} is neither a folder nor a hub id. Check it."
            )

    def decide(self, adapter: Path) -> Rebasing:
        """Decides for one adapter.

        The original model is fetched and its channel scales are fitted on first use. Raises
        HubError if it cannot be read, except that being offline, or a gated or missing original
        that only the adapter's config names, gives a doubtful result.
        """
        if not self._info.may_be_rescaled:
            return Rebasing(reason="the checkpoint's method rescales no channels")
        if self._is_off:
            return Rebasing(reason="--lora-rebase is off")
        config = _config_of(adapter)
        trained_on = _text(config, "base_model_name_or_path")
        if self._is_served(trained_on):
            return Rebasing(reason="it was trained on the served checkpoint")
        if self._original:
            return self._against(self._original, None)
        if not trained_on:
            return self._unresolved("it does not name its base model")
        # A hub id has the form OWNER/NAME. Anything else was a path on the training machine.
        if not _local_folder(trained_on) and not (is_hub_id(trained_on) and "/" in trained_on):
            return self._unresolved(f"its base model, {trained_on!r}, is not on this machine")
        return self._against(trained_on, _text(config, "revision") or None)

    def _against(self, original: str, revision: str | None) -> Rebasing:
        original = redirected(original)
        try:
            if folder := _local_folder(original):
                scales = self._cache.against_folder(folder)
            else:
                scales = self._cache.against_repository(original, revision)
        except OfflineError:
            return self._unresolved(f"{original!r} is not cached and the hub is switched off")
        except (HubError, CheckpointError, OSError) as error:
            # A retry would not help, and the user did not name this model with --lora-base-model.
            if isinstance(error, GatedError | NoSuchPathError) and not self._original:
                state = "gated" if isinstance(error, GatedError) else "not on the hub, or private"
                return self._unresolved(f"its base model, {original!r}, is {state}")
            raise HubError(
                f"Its original model, {original!r}, is needed to rebase it and cannot be read: "
                f"{error} Name a copy of the original with --lora-base-model, or serve adapters as "
                "stored with --lora-rebase off."
            ) from error
        if scales.verdict == _core.ScalesVerdict.OTHER_MODEL:
            return self._unresolved(f"{original!r} does not match. {scales.summary.rstrip('.')}")
        return Rebasing(scales)

    def _unresolved(self, cause: str) -> Rebasing:
        risk = "AWQ rescales" if self._info.is_awq else "This checkpoint may have rescaled"
        reason = (
            f"{cause}. {risk} channels, which harms an adapter trained on the original. Name that "
            "model's folder with --lora-base-model"
        )
        return Rebasing(reason=reason, is_unresolved=True)

    def _is_served(self, name: str) -> bool:
        if folder := _local_folder(name):
            return folder.samefile(self._served_folder)
        in_hub_cache = f"models--{name.replace('/', '--')}" in self._served_folder.parts
        return in_hub_cache or name == self._served_name


def _local_folder(name: str) -> Path | None:
    path = os.path.expanduser(name)
    return Path(path) if os.path.isdir(path) else None


def _config_of(adapter: Path) -> Json:
    try:
        return read_json(adapter / CONFIG)
    except CheckpointError:
        return {}  # the engine reads the config next and gives a better error


def _text(config: Json, key: str) -> str:
    value = config.get(key)
    return value if isinstance(value, str) else ""
