"""The flags of `graft serve` that are the server's own. Imports none of the web stack."""

# The helpers that make fields return dataclasses.field().
# ruff: noqa: RUF009

import argparse
import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graft.adapters.folder import AdapterFolder
from graft.args.fields import (
    NO_PLUG_INS,
    Options,
    choice,
    count,
    no_effect,
    option,
    parse_json_object,
    refused,
    seconds,
    switch,
)
from graft.base.environment import is_switched_on, whole_number
from graft.errors import OptionError, brief
from graft.parsers.detection import NO_PARSER, TOOL_PARSERS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoRAModule:
    name: str
    path: str
    base_model_name: str | None = None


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


def _parse_strings(text: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [text]
    with contextlib.suppress(ValueError, RecursionError):
        items: list[str] = json.loads(text)
        if all(isinstance(item, str) for item in items):
            return items
    raise argparse.ArgumentTypeError(f"{brief(text)} is not a JSON list of strings")


def _cors_list(what: str) -> Any:  # noqa: ANN401
    description = f"The {what} that browsers may use, as a JSON list. Default: any."
    return option(_parse_strings, description, default=("*",), metavar="JSON")


def _file(description: str) -> Any:  # noqa: ANN401
    return option(os.path.expanduser, description, metavar="FILE")


@dataclass(repr=False)
class ServerArgs(Options):
    help_title = "server"

    model: str  # as the user wrote it
    # The flags of these two fields are declared by EngineArgs, as in vLLM.
    served_model_name: list[str] | None = None
    enable_log_requests: bool | None = None

    host: str | None = option(str, "Address to listen on. Default: every interface.")
    port: int = option(
        int, "Port to listen on; 0 picks a free one.", default=8000, limits=(0, 65535), metavar="N"
    )
    uds: str | None = _file("A Unix socket to listen on, in place of a port.")
    root_path: str = option(str, "The prefix that a proxy gives paths.", default="", metavar="PATH")
    api_key: Sequence[str] = option(
        str,
        "Keys, one of which requests must bring. Default: VLLM_API_KEY, or no check.",
        default=(),
        is_list=True,
        accumulates=True,
        is_secret=True,
        metavar="KEY",
    )
    ssl_certfile: str | None = _file("A PEM certificate, which turns TLS on.")
    ssl_keyfile: str | None = _file("The certificate's key, if it is in a file of its own.")
    ssl_ca_certs: str | None = _file("The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = count("A client's certificate: 1 checks it, 2 needs it.", 0, 2, default=0)
    allowed_origins: Sequence[str] = _cors_list("origins")
    allowed_methods: Sequence[str] = _cors_list("methods")
    allowed_headers: Sequence[str] = _cors_list("headers")
    allow_credentials: bool = switch("Let browsers send credentials across origins.")
    max_open_sequences: int = count(
        "Running and queued sequences beyond which requests get 503. Default: 16K.", default=2**14
    )
    response_store_bytes: int = count(
        "Memory for the responses that /v1/responses stores; 0 stores none. Default: 256M.",
        0,
        2**63 - 1,
        default=2**28,
    )
    max_step_seconds: float = seconds(
        "How long a step may run before /health fails. Default: 300.", default=300.0
    )
    shutdown_timeout: float = seconds(
        "How long open requests may go on after SIGTERM. Default: 25.", default=25.0
    )

    lora_modules: Sequence[LoRAModule] = option(
        _parse_lora_module,
        "Adapters to serve: NAME=PATH, or JSON with name, path and base_model_name.",
        default=(),
        is_list=True,
        accumulates=True,
        metavar="NAME=PATH",
    )
    lora_dir: str | None = option(
        str,
        "A folder of adapters. Each is loaded on first use, under its folder's name.",
        metavar="FOLDER",
    )

    chat_template_content_format: str = choice(
        "Whether the template gets a message's content as a string or as parts.",
        "auto",
        "string",
        "openai",
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        parse_json_object, "Variables for the template, where a request sets none."
    )
    trust_request_chat_template: bool = switch("Let requests bring their own template.")
    response_role: str = option(str, "Role of replies. Default: assistant.", default="assistant")
    enable_auto_tool_choice: bool = switch(
        "Let the model choose whether to call a tool, if --tool-call-parser names a parser."
    )
    tool_call_parser: str | None = option(
        str,
        "How the model writes tool calls. Default: auto, which goes by the checkpoint.",
        choices=TOOL_PARSERS,
    )
    exclude_tools_when_tool_choice_none: bool = switch(
        "Keep tools out of the prompt when tool_choice is none."
    )
    return_tokens_as_token_ids: bool = switch("Write tokens in logprobs as token_id:N.")
    enable_prompt_tokens_details: bool = switch("Report cached prompt tokens in usage.")
    enable_force_include_usage: bool = switch("Put usage in every stream.")
    enable_tokenizer_info_endpoint: bool = switch("Serve GET /tokenizer_info.")
    disable_uvicorn_access_log: bool = switch("Do not log each HTTP request.")
    uvicorn_log_level: str = choice(
        "A level above info also turns the HTTP access log off.",
        "info",
        "debug",
        "warning",
        "error",
        "critical",
    )
    enable_request_id_headers: bool = switch("Put X-Request-Id in every reply.")
    disable_fastapi_docs: bool = switch("Do not serve the page at /, /docs or /openapi.json.")

    api_server_count: int | None = no_effect(int, short="-asc")
    disable_frontend_multiprocessing: bool | None = no_effect(bool)
    enable_server_load_tracking: bool | None = no_effect(bool)
    max_log_len: int | None = no_effect(int)

    enable_log_outputs: bool | None = refused("graft logs no text of requests or replies.", bool)
    middleware: str | None = refused(NO_PLUG_INS)
    tool_parser_plugin: str | None = refused(NO_PLUG_INS)
    reasoning_parser_plugin: str | None = refused(NO_PLUG_INS)

    ssl_ciphers: str | None = option(str, "OpenSSL's list of the ciphers allowed up to TLS 1.2.")
    disable_access_log_for_endpoints: str = option(
        str,
        "Paths to leave out of the access log, separated by commas.",
        default="",
        metavar="PATHS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [*set(self.served_model_names), *(module.name for module in self.lora_modules)]
        name, uses = Counter(names).most_common(1)[0]
        if uses > 1:
            raise OptionError(
                f"--lora-modules: {name!r} names two models. Give each adapter its own name."
            )
        if self.enable_auto_tool_choice and self.tool_call_parser == NO_PARSER:
            raise OptionError(
                "--enable-auto-tool-choice needs another --tool-call-parser than none."
            )
        # A secret that was mounted from a file often ends in a line break.
        keys = self.api_key or filter(None, [os.environ.get("VLLM_API_KEY")])
        self.api_key = [key.strip() for key in keys]
        if not all(self.api_key):
            raise OptionError("An API key is empty. Check --api-key and VLLM_API_KEY.")
        self.keep_alive_seconds = whole_number("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 5)
        self.dev_mode = is_switched_on("VLLM_SERVER_DEV_MODE")
        self.allow_runtime_lora_updating = is_switched_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        folder = self.lora_dir or _resolver_folder(self.allow_runtime_lora_updating)
        self.lora_folder = AdapterFolder(folder) if folder else None

    @property
    def served_model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @property
    def access_log(self) -> bool:
        return not self.disable_uvicorn_access_log


def _resolver_folder(allows_updates: bool) -> str | None:
    """The adapter folder of vLLM's resolver plug-in. vLLM loads it unless VLLM_PLUGINS omits it."""
    plugins = os.environ.get("VLLM_PLUGINS")
    names = [name.strip() for name in (plugins or "").split(",")]
    if "lora_hf_hub_resolver" in names:
        logger.warning("graft has no lora_hf_hub_resolver. Use --lora-modules or --lora-dir.")
    is_on = allows_updates if plugins is None else "lora_filesystem_resolver" in names
    return os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR") if is_on else None
