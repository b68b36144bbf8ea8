"""Which GGUF files a name means, in a folder and on the hub."""

import json
import os
import subprocess
import sys

import pytest
from stub_hub import StubHub
from support import write_files

from graft.checkpoint.hub import Hub
from graft.errors import HubError

SPLIT = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
FILES = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.q4_0.gguf", *SPLIT]
FILES += ["mmproj-BF16.gguf", "mmproj-F16.gguf", "imatrix.gguf", "imatrix.bin", "config.json"]
# Prints the model and the projector that the engine would be given, or the error.
RESOLVE = """
import json, sys
from graft.args.engine import EngineArgs
from graft.errors import HubError
for flags in json.loads(sys.argv[1]):
    try:
        args = EngineArgs(**flags)
        options = args.engine_options(args.fetch_model())
        print(options.model.name, options.mmproj.name)
    except HubError as error:
        print(error)
"""


def folder_with(tmp_path, names):
    return write_files(tmp_path, dict.fromkeys(names, b"GGUF"))


@pytest.mark.parametrize(
    ("names", "ending", "chosen"),
    [
        (FILES, "", "m-Q4_K_M.gguf"),
        (FILES, ":F16", "m-F16.gguf"),
        (FILES, ":Q4_0", "m.q4_0.gguf"),
        (FILES, ":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (FILES, ":q8_0", SPLIT[0]),
        (FILES, f"/{SPLIT[1]}", SPLIT[0]),
        (["m-F16.gguf", *SPLIT], "", SPLIT[0]),
        (["m-Q2_K.gguf", "mmproj-m-Q8_0.gguf"], "", "m-Q2_K.gguf"),
        (["m-Q4_K_M.gguf", "model.safetensors"], "", ""),
        (["m-Q4_K_M.gguf", "model.safetensors"], ":Q4_K_M", "m-Q4_K_M.gguf"),
        (["sha256-12ab"], "/sha256-12ab", "sha256-12ab"),
    ],
)
def test_a_file_of_a_folder_is_chosen_by_its_type(names, ending, chosen, tmp_path):
    assert Hub().model(f"{folder_with(tmp_path, names)}{ending}") == tmp_path / chosen


@pytest.mark.parametrize(
    ("names", "ending", "message"),
    [
        (FILES, ":Q4_K", "no GGUF file for 'Q4_K'.*m-Q4_K_M.gguf"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "", "several.*: a-Q4_K_M.gguf, b-Q4_K_M.gguf"),
        (["m-Q2_K.gguf", "m-Q6_K.gguf"], "", "several.*: m-Q2_K.gguf, m-Q6_K.gguf"),
        (["model.safetensors"], ":Q4_0", "no GGUF file of a model"),
        (FILES, "/typo.gguf", "no such file"),
    ],
)
def test_a_name_that_fits_no_file_or_several_gets_the_choices(names, ending, message, tmp_path):
    with pytest.raises(HubError, match=message):
        Hub().model(f"{folder_with(tmp_path, names)}{ending}")


def test_only_the_chosen_files_are_downloaded_and_they_serve_offline(tmp_path):
    repos = {
        "open/m": {"main": {name: name.encode() for name in FILES}},
        "open/text": {"main": {}, "v2": {"t-Q4_0.gguf": b"t", "mmproj-F16.gguf": b"p"}},
    }
    cases = [
        {"model": "open/m"},
        {"model": "open/m:Q8_0"},
        {"model": f"open/m/{SPLIT[1]}"},
        {"model": "open/text/t-Q4_0.gguf", "revision": "v2", "language_model_only": True},
        {"model": "open/m:Q2_K"},
        {"model": "open/typo:Q4_0"},
    ]
    with StubHub(repos) as hub:

        def resolve(**variables):
            command = [sys.executable, "-c", RESOLVE, json.dumps(cases)]
            environment = os.environ | hub.environment(tmp_path) | variables
            return subprocess.check_output(command, env=environment, text=True).splitlines()

        *found, absent, typo = resolve()
        split = "m-Q8_0-00001-of-00002.gguf mmproj-F16.gguf"
        assert found == ["m-Q4_K_M.gguf mmproj-F16.gguf", split, split, "t-Q4_0.gguf "]
        assert "no GGUF file for 'Q2_K'" in absent
        assert "no repository of that name" in typo
        assert sorted(hub.downloads) == [*SPLIT, "m-Q4_K_M.gguf", "mmproj-F16.gguf", "t-Q4_0.gguf"]
        hub.paths.clear()
        *cached, absent, _ = resolve(HF_HUB_OFFLINE="1")
        assert cached == found
        assert "unset HF_HUB_OFFLINE" in absent
        assert hub.paths == []
