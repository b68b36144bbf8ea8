import pytest
from actor import Actor
from support import ADAPTERS, LLAMA, Server, edited_copy, published_template, read_json


@pytest.fixture(scope="module")
def qwen_server(tmp_path_factory):
    """Qwen3's published template, from which the server picks its parsers with no flags."""
    config = read_json(LLAMA / "config.json") | {"max_position_embeddings": 4096}
    files = {"config.json": config, "chat_template.jinja": published_template("qwen3")}
    folder = edited_copy(LLAMA, tmp_path_factory.mktemp("model"), files)
    with Server(folder, "--lora-modules", f"llama-r8={ADAPTERS / 'llama-r8'}") as server:
        yield server


@pytest.fixture
def actor(qwen_server, monkeypatch):
    return Actor(qwen_server, monkeypatch)
