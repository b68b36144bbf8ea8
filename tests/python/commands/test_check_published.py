"""`graft check --static` on published configs and tensor lists, which sparse files stand in for."""

import pytest
from sparse_checkpoint import write_sparse_checkpoint
from support import FIXTURES

from graft import EngineArgs
from graft.commands.check.examine import examine

PUBLISHED = sorted((FIXTURES / "published").glob("*.json"))
# These have tens of thousands of tensors. The first layers have one of each kind.
NUM_LAYERS = {
    "DeepSeek-V3": 4,
    "GLM-4.5-Air": 2,
    "Kimi-K2-Instruct": 2,
    "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": 6,
    "Qwen3-Next-80B-A3B-Thinking": 4,
}
TEXT_ONLY = {"Muse-Glimmer-30B"}
# The weights may not fit this machine, and the tokenizer is a tiny model's.
EXPECTED_WARNINGS = {"memory", "tokenizer-doubtful"}


@pytest.mark.parametrize("published", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_checkpoint_is_sound(published, tmp_path):
    write_sparse_checkpoint(published, tmp_path, NUM_LAYERS.get(published.stem))
    args = EngineArgs(tmp_path, num_threads=1, language_model_only=published.stem in TEXT_ONLY)
    report = examine(args, {}, is_static=True, progress=lambda stage: None)
    (tmp_path / "model.safetensors").unlink()
    assert [each for each in report.findings if each.code not in EXPECTED_WARNINGS] == []
    assert report.checkpoint is not None
