"""OpenVINO GenAI, behind openvino_server.py."""

from dataclasses import dataclass
from pathlib import Path

from bench.peers.openvino_model import FOLDER, NO_TELEMETRY
from graft.base.files import Json
from graft.commands.bench.servers import Program, Setup, adapter_name


@dataclass(frozen=True)
class OpenVino(Program):
    python: Path  # of an environment with openvino-genai
    models: Path
    num_threads: int

    def command(self, setup: Setup, port: int) -> list[object]:
        words: list[object] = [self.python, Path(__file__).with_name("openvino_server.py")]
        words += [self.models / FOLDER, "--port", port, "--num-threads", self.num_threads]
        words += ["--max-num-seqs", setup.num_sequences]
        if setup.prefix_caching:
            words.append("--enable-prefix-caching")
        adapters = [self.models / adapter_name(index) for index in range(setup.num_adapters)]
        return [*words, "--adapters", *adapters]

    def request_fields(self, setup: Setup, adapter: int | None) -> Json:
        return {"model": "base" if adapter is None else adapter_name(adapter)}

    def environment(self, setup: Setup) -> dict[str, str]:
        return NO_TELEMETRY

    def can_serve(self, setup: Setup) -> bool:
        # This is classification's setup, whose top logprobs OpenVINO does not give.
        return not (setup.prefix_caching and setup.num_sequences > 1)
