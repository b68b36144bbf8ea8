import pytest
from support import write_files

from graft import CheckpointError, OptionError
from graft.checkpoint.generation_config import SamplingDefaults, load_sampling_defaults

STORED = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 9, "do_sample": False}
VALUES = {"temperature": 0.6, "top_k": 20, "max_tokens": 9}


def test_sources_and_caps(tmp_path):
    folder = write_files(tmp_path, {"generation_config.json": STORED})
    assert load_sampling_defaults(folder, "auto", None) == SamplingDefaults(VALUES, None)
    assert load_sampling_defaults(folder, "vllm", None) == SamplingDefaults({}, None)
    assert load_sampling_defaults(folder / "x", str(folder), None) == SamplingDefaults(VALUES, 9)
    overridden = load_sampling_defaults(folder, "auto", {"max_new_tokens": 4})
    assert overridden == SamplingDefaults(VALUES | {"max_tokens": 4}, 4)


def test_bad_values_are_named(tmp_path):
    with pytest.raises(CheckpointError, match="cannot be read"):
        load_sampling_defaults(tmp_path, str(tmp_path), None)
    with pytest.raises(OptionError, match="num_beams"):
        load_sampling_defaults(tmp_path, "auto", {"num_beams": 2})
    write_files(tmp_path, {"generation_config.json": {"top_p": 7}})
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p .* not 7"):
        load_sampling_defaults(tmp_path, "auto", None)


def test_penalties_may_have_defaults(tmp_path):
    folder = write_files(tmp_path, {"generation_config.json": {"frequency_penalty": 0.5}})
    defaults = load_sampling_defaults(folder, "auto", {"presence_penalty": 1.5})
    assert defaults.values == {"frequency_penalty": 0.5, "presence_penalty": 1.5}
