"""Says why there is no route at a path."""

import difflib
from collections.abc import Sequence

from graft.errors import brief

_CAUSES = {
    "Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.": (
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    ),
    "Start the server with VLLM_SERVER_DEV_MODE=1.": (
        "/is_sleeping",
        "/reset_prefix_cache",
        "/server_info",
    ),
    "Start the server with --enable-tokenizer-info-endpoint.": ("/tokenizer_info",),
    "Start the server without --disable-fastapi-docs.": ("/docs", "/openapi.json"),
    "graft stores no conversations. Use previous_response_id.": ("/v1/conversations",),
    "Use `graft run-batch` for a batch.": ("/v1/batches", "/v1/messages/batches"),
    "graft serves no embedding or reranking models.": (
        *("/pooling", "/rerank", "/score"),
        *("/v1/embeddings", "/v1/rerank", "/v1/score", "/v2/rerank"),
    ),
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
