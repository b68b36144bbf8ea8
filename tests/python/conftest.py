import os

import pytest

# Set before huggingface_hub is imported: no test may reach a real hub.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("VLLM_API_KEY", None)
os.environ.pop("VLLM_ALLOW_RUNTIME_LORA_UPDATING", None)
os.environ.pop("VLLM_LORA_RESOLVER_CACHE_DIR", None)

from support import ADAPTERS, LLAMA, Server

from graft import LLM


@pytest.fixture(autouse=True)
def scale_cache(tmp_path_factory, monkeypatch):
    """Each test has its own, and none touches the user's."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "graft/scales"


@pytest.fixture(scope="session")
def llm():
    return LLM(LLAMA)


@pytest.fixture(scope="session")
def server():
    adapters = [f"{name}={ADAPTERS / name}" for name in ("llama-r8", "llama-r64", "llama-qv")]
    with Server(LLAMA, "--enable-prompt-tokens-details", "--lora-modules", *adapters) as running:
        yield running
