"""The flags of `graft serve` that are the server's own. Imports none of the web stack."""

import argparse
import os
from collections import Counter
from dataclasses import dataclass

from graft.adapters.folder import AdapterFolder
from graft.engine_args import parse_json_object
from graft.errors import OptionError, brief


@dataclass(frozen=True)
class LoRAModule:
    name: str
    path: str
    base_model_name: str | None = None


@dataclass(frozen=True)
class ServerArgs:
    model: str  # as the user wrote it
    host: str | None
    port: int
    served_model_names: list[str]
    lora_modules: list[LoRAModule]
    lora_folder: AdapterFolder | None
    allow_runtime_lora_updating: bool
    return_tokens_as_token_ids: bool
    enable_prompt_tokens_details: bool
    enable_force_include_usage: bool
    access_log: bool

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise OptionError(f"--port must be from 0 to 65535, not {brief(self.port)}.")
        names = [*set(self.served_model_names), *(module.name for module in self.lora_modules)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise OptionError(
                f"--lora-modules: {name!r} names two models. Give each adapter its own name."
            )
        if os.environ.get("VLLM_API_KEY"):
            raise OptionError(
                "VLLM_API_KEY is set, but graft cannot check API keys, so the server would be open "
                "to all. Check keys in a proxy, and unset the variable."
            )

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("server")
        group.add_argument("--host", help="Address to listen on. Default: every interface.")
        group.add_argument("--port", type=int, default=8000, help="Default: 8000; 0 picks one.")
        group.add_argument(
            "--served-model-name",
            nargs="+",
            metavar="NAME",
            help="Names of the base model; replies carry the first. Default: MODEL.",
        )
        group.add_argument(
            "--lora-modules",
            nargs="+",
            action="extend",
            type=_parse_lora_module,
            metavar="NAME=PATH",
            help="Adapters to serve: NAME=PATH, or JSON with name, path and base_model_name.",
        )
        group.add_argument(
            "--lora-dir",
            metavar="FOLDER",
            help="A folder of adapters. Each is loaded on first use, under its folder's name.",
        )
        for flag, description in {
            "--return-tokens-as-token-ids": "Write tokens in logprobs as token_id:N.",
            "--enable-prompt-tokens-details": "Report cached prompt tokens in usage.",
            "--enable-force-include-usage": "Put usage in every stream.",
            "--disable-uvicorn-access-log": "Do not log each request.",
        }.items():
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "ServerArgs":
        switch = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
        allows_updates = switch.strip().lower() in ("1", "true")
        folder = args.lora_dir or _resolver_folder(allows_updates)
        return cls(
            model=args.model,
            host=args.host,
            port=args.port,
            served_model_names=args.served_model_name or [args.model],
            lora_modules=args.lora_modules or [],
            lora_folder=AdapterFolder(folder) if folder else None,
            allow_runtime_lora_updating=allows_updates,
            return_tokens_as_token_ids=bool(args.return_tokens_as_token_ids),
            enable_prompt_tokens_details=bool(args.enable_prompt_tokens_details),
            enable_force_include_usage=bool(args.enable_force_include_usage),
            access_log=not args.disable_uvicorn_access_log,
        )


def _resolver_folder(allows_updates: bool) -> str | None:
    """The folder of vLLM's resolver. Without a list of plug-ins, vLLM loads them all."""
    plugins = os.environ.get("VLLM_PLUGINS")
    names = [name.strip() for name in (plugins or "").split(",")]
    is_on = allows_updates if plugins is None else "lora_filesystem_resolver" in names
    return os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR") if is_on else None


def _parse_lora_module(text: str) -> LoRAModule:
    if text.lstrip().startswith("{"):
        fields = {key: value for key, value in parse_json_object(text).items() if value is not None}
    else:
        fields = dict(zip(("name", "path"), text.split("=", 1), strict=False))
    has_right_keys = {"name", "path"} <= fields.keys() <= {"name", "path", "base_model_name"}
    if not has_right_keys or not all(value and isinstance(value, str) for value in fields.values()):
        raise argparse.ArgumentTypeError(
            f"{brief(text)} is neither NAME=PATH nor JSON with name, path and base_model_name"
        )
    return LoRAModule(**fields)
