"""Computes next-token distributions over one text with graft or transformers, and caches them."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.quality.distributions import Distributions
from graft import _core


def fingerprint(path: Path | None) -> list[object]:
    if path is None:
        return []
    files = sorted(path.resolve().iterdir()) if path.is_dir() else [path.resolve()]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@dataclass(frozen=True)
class Scorer:
    windows: list[list[int]]
    top_k: int
    cache: Path
    reference_python: Path
    quantization: str
    int8_rounding: bool
    num_threads: int | None

    def fast(self, model: Path, adapter: Path | None) -> Distributions:
        return self._run_graft(model, adapter, "auto")

    def float32(self, model: Path, adapter: Path | None) -> Distributions:
        def write(path: Path) -> None:
            self._run_graft(model, adapter, "float32").save(path)

        return self._cached(f"graft{self.quantization}", model, adapter, write)

    def transformers(self, model: Path, adapter: Path | None) -> Distributions:
        def write(path: Path) -> None:
            job = {"model": model, "adapter": adapter, "output": path}
            text = json.dumps(job | {"windows": self.windows, "top_k": self.top_k}, default=str)
            command = [str(self.reference_python), "-m", "bench.quality.reference_logprobs"]
            if subprocess.run(command, input=text, text=True).returncode != 0:
                sys.exit(f"error: transformers failed on {model}. Check --reference-python.")

        return self._cached("transformers", model, adapter, write)

    def _cached(
        self, side: str, model: Path, adapter: Path | None, write: Callable[[Path], None]
    ) -> Distributions:
        key = json.dumps([fingerprint(model), fingerprint(adapter), self.windows, self.top_k])
        path = self.cache / f"{side}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz"
        if not path.exists():
            print(f"Computing {path.name}: {model}, adapter {adapter}", file=sys.stderr)
            self.cache.mkdir(parents=True, exist_ok=True)
            write(path)
        return Distributions.load(path)

    def _run_graft(self, model: Path, adapter: Path | None, dtype: str) -> Distributions:
        options = _core.EngineOptions()
        options.model, options.dtype, options.quantization = model, dtype, self.quantization
        options.int8_rounding, options.num_threads = self.int8_rounding, self.num_threads
        if dtype == "float32":
            options.device = "cpu"
        options.max_model_len = len(self.windows[0]) + 1
        engine = _core.Engine(options)
        sampling = _core.SamplingParams()
        sampling.max_tokens, sampling.prompt_logprobs = 1, min(self.top_k, engine.info.vocab_size)
        request = _core.Request()
        request.sampling = sampling
        if adapter:
            request.adapter = engine.load_adapter(adapter)
        token_ids, logprobs = [], []
        for window in self.windows:
            request.prompt_token_ids = window
            for position in prompt_logprobs(engine, request):
                token_ids.append(np.array(position.top_token_ids, np.int32))
                logprobs.append(np.array(position.top_logprobs, np.float32))
        engine.stop()
        return Distributions(np.stack(token_ids), np.stack(logprobs))


def prompt_logprobs(engine: _core.Engine, request: _core.Request) -> list[_core.TokenLogprobs]:
    engine.submit([request])
    while not (outputs := engine.poll(1.0)):
        pass
    if outputs[0].error:
        sys.exit(f"error: {outputs[0].error}")
    return outputs[0].prompt_logprobs
