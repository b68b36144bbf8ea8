"""Says why there is no route at a path."""

import difflib
from collections.abc import Sequence

from graft.errors import NO_WEIGHT_UPDATES, brief

_CAUSES = {
    "Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.": (
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    ),
    "Start the server with VLLM_SERVER_DEV_MODE=1.": (
        *("/get_world_size", "/reset_prefix_cache", "/server_info"),
        *("/is_paused", "/is_sleeping", "/pause", "/resume", "/sleep", "/wake_up"),
    ),
    NO_WEIGHT_UPDATES: (
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/collective_rpc"),
        *("/start_weight_update", "/update_weights", "/finish_weight_update"),
        *("/start_draft_weight_update", "/update_weight_version", "/weight_checker"),
        *("/init_communicator", "/update_named_param"),  # those of TRL's own, older server
    ),
    "Start the server with --enable-tokenizer-info-endpoint.": ("/tokenizer_info",),
    "Start the server without --disable-fastapi-docs.": ("/docs", "/openapi.json"),
    "graft stores no conversations. Use previous_response_id.": ("/v1/conversations",),
    "Use `graft run-batch` for a batch.": ("/v1/batches", "/v1/messages/batches"),
    "Use /v1/embeddings, or /v2/embed with Cohere's ClientV2.": ("/v1/embed", "/embed"),
    "graft takes no audio.": ("/v1/audio",),
}
_MAX_COMPARED_CHARACTERS = 100


def explain_missing(path: str, routes: Sequence[str]) -> str:
    start = f"There is no route {brief(path)}."
    for cause, paths in _CAUSES.items():
        if any(f"{path}/".startswith(f"{one}/") for one in paths):
            return f"{start} {cause}"
    if close := difflib.get_close_matches(path[:_MAX_COMPARED_CHARACTERS], routes, 1, 0.8):
        return f"{start} Did you mean {close[0]}? Check the client's base URL."
    return f"{start} The routes are {', '.join(dict.fromkeys(routes))}."
