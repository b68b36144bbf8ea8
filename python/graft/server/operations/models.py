"""GET /v1/models and /v1/models/{id}."""

from graft.adapters.store import Listing
from graft.base.files import Json
from graft.runtime.tasks import task_names
from graft.server.context import Context, unknown_model

_PERMISSION = {
    "object": "model_permission",
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


def list_models(context: Context, created: int) -> Json:
    """Lists the base model's names, then the adapters, which have a non-null `parent`."""
    names, root = context.args.served_model_names, context.args.model
    max_len, tasks = context.model.max_model_len, {"tasks": context.model.tasks}
    cards = [_card(name, root, None, max_len, created) | tasks for name in names]
    cards += [
        _card(adapter.name, adapter.path, adapter.base_model_name or names[0], None, created)
        | _state(adapter)
        for adapter in context.model.adapters.listings()
        if adapter.name not in names
    ]
    return {"object": "list", "data": cards}


def find_model(context: Context, created: int, name: str) -> Json:
    cards: list[Json] = list_models(context, created)["data"]
    for card in cards:
        if card["id"] == name:
            return card
    raise unknown_model(name)


def _state(adapter: Listing) -> Json:
    """An adapter's status fields. All but in_memory are null until it has been read once."""
    first = adapter.first_read
    return {
        "version": first and first.version,
        "tasks": first and task_names(first.tasks),
        "in_memory": adapter.is_in_memory,
        "rebased": first and first.is_moved,
        "rebase_note": first and first.rebase_note,
    }


def _card(name: str, root: str, parent: str | None, max_len: int | None, created: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "graft",
        "root": root,
        "parent": parent,
        "max_model_len": max_len,
        "permission": [{"id": f"modelperm-{name}", "created": created, **_PERMISSION}],
    }
