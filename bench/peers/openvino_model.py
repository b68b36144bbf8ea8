"""Exports the random Llama model for OpenVINO."""

import os
import subprocess
import tempfile
from pathlib import Path

from bench.models import checkpoints
from bench.models.llama import GROUP_SIZE, LLAMA_1B
from bench.models.vocabulary import Vocabulary

FOLDER = "openvino"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_OFFLINE": "1"}


def write_model(models: Path, exporter: Path, vocabulary: Vocabulary) -> None:
    """optimum-cli makes the layers int4, and the table that is also the head int8."""
    with tempfile.TemporaryDirectory(dir=models) as source:
        checkpoints.write_checkpoint(
            Path(source), LLAMA_1B, checkpoints.FORMATS["float16"], vocabulary
        )
        words = [exporter, "export", "openvino", "--model", source, "--weight-format", "int4"]
        words += ["--group-size", str(GROUP_SIZE), "--ratio", "1"]
        words += ["--task", "text-generation-with-past", models / FOLDER]
        command = list(map(str, words))
        if subprocess.run(command, env=os.environ | NO_TELEMETRY).returncode != 0:
            raise SystemExit("optimum-cli failed. It needs a torch that has torch.jit.trace.")
