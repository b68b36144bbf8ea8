import os

import pytest

# Set before huggingface_hub is imported: no test may reach a real hub.
os.environ["HF_HUB_OFFLINE"] = "1"
# The tests are of the CPU even on a machine with a GPU, but for those in gpu/.
os.environ.setdefault("GRAFT_DEVICE", "cpu")

from support import ADAPTERS, LLAMA, Server

from graft import LLM

for variable in [name for name in os.environ if name.startswith("VLLM_")]:
    del os.environ[variable]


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
