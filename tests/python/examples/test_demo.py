import os
import re
import subprocess
import sys

from support import PATIENCE_SECONDS, ROOT


def test_without_a_network_the_demo_says_so_and_uses_a_fixture(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py"],
        text=True,
        timeout=PATIENCE_SECONDS,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)},
    )
    assert "the hub cannot be reached" in output
    answers = dict(re.findall(r"^(base|llama-r8|llama-qv) +(.+)$", output, re.MULTILINE))
    assert len(set(answers.values())) == 3
