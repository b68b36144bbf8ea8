"""Runs graft in processes of their own, on the simulated driver that GRAFT_SIMULATOR holds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import LLAMA, PATIENCE_SECONDS

FOLDER = os.environ.get("GRAFT_SIMULATOR", "")

needs_simulator = pytest.mark.skipif(
    not (FOLDER and Path(FOLDER, "libcuda.so.1").exists()),
    reason="GRAFT_SIMULATOR names no folder with the simulated libcuda.so.1",
)

_START = """
import ctypes, json, sys
from graft import OptionError
from graft.args.engine import EngineArgs
from graft.runtime.loading import load_model

try:
    info = load_model(EngineArgs(sys.argv[1], **json.loads(sys.argv[2]))).engine.info
except OptionError as error:
    print(json.dumps({"error": str(error)}))
else:
    facts = {name: getattr(info, name) for name in dir(info) if not name.startswith("_")}
    with open("/proc/self/maps") as maps:
        facts["loaded_driver"] = "libcuda" in maps.read()
    if facts["loaded_driver"]:
        report = ctypes.CDLL("libcuda.so.1").graft_sim_report
        report.restype = ctypes.c_char_p
        facts["counters"] = json.loads(report())
    print(json.dumps(facts, default=str))
"""


def simulated(**variables):
    """The environment of a machine with a GPU, where nothing is forced. Races are tested in C++."""
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [FOLDER, os.getenv("LD_LIBRARY_PATH")])),
        "GRAFT_DEVICE": "",
        "GRAFT_ISA": "",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "GRAFT_SIM_RACES": "0",
    } | {name: str(value) for name, value in variables.items()}


def run_script(script, *words, **variables):
    """Gives what it printed, as JSON."""
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        env=os.environ | simulated(**variables),
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start(model=LLAMA, **settings):
    """An engine's info, or {"error": ...}. Settings in capitals are environment variables."""
    variables = {name: settings.pop(name) for name in list(settings) if name.isupper()}
    return run_script(_START, model, json.dumps(settings), **variables)


def has_line(lines, *words):
    return any(all(word in line for word in words) for line in lines)
