import os
import pty
import re
import signal
import subprocess
import sys

import httpx
import pytest
from support import PATIENCE_SECONDS, ROOT

DEMO = [sys.executable, ROOT / "examples/demo.py"]


@pytest.fixture
def offline(tmp_path):
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}


def test_without_a_network_the_demo_says_so_and_uses_a_fixture(offline):
    output = subprocess.check_output(DEMO, text=True, timeout=PATIENCE_SECONDS, env=offline)
    assert "the hub cannot be reached" in output
    answers = dict(re.findall(r"^(base|llama-r8|llama-qv) +(.+)$", output, re.MULTILINE))
    assert len(set(answers.values())) == 3
    assert "Keep the server up" not in output


def test_on_a_terminal_the_demo_keeps_the_page_up_until_interrupted(offline):
    ours, its = pty.openpty()
    # In a background job SIGINT is ignored, and the demo would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    demo = subprocess.Popen(DEMO, stdin=its, stdout=its, env=offline)
    signal.signal(signal.SIGINT, previous)
    os.close(its)
    with demo, open(ours, errors="replace") as screen:
        try:
            os.write(ours, b"y\n")
            url = next(found[1] for line in screen if (found := re.search(r"Open (\S+)", line)))
            assert "<title>graft</title>" in httpx.get(url, trust_env=False).text
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(PATIENCE_SECONDS) == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)
