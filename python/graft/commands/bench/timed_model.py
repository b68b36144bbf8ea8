"""The model under test: its server command, its workload sizes and its ceilings."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from graft import _core
from graft.args.cpu_binding import bind_this_thread
from graft.args.engine import EngineArgs
from graft.commands.bench.adapters import write_random_adapter
from graft.commands.bench.ceilings import Limits, ceiling
from graft.commands.bench.servers import Graft, adapter_name
from graft.commands.bench.workloads import MIN_CONTEXT, Sizes, Workload
from graft.errors import CheckpointError, OptionError
from graft.runtime import tasks

logger = logging.getLogger(__name__)

_RANK = 16
_Result = TypeVar("_Result")


class TimedModel:
    def __init__(self, args: EngineArgs, adapters: Sequence[str], sizes: Sizes) -> None:
        """Uses the first `sizes.num_adapters` of `adapters`, which are folders or hub ids."""
        hub = args.hub()
        # The workloads check logprobs, which needs this mode.
        self._args = dataclasses.replace(args, logprobs_mode="raw_logprobs")
        self._wanted_sizes = sizes
        folder = args.fetch_model()
        self._adapters = [hub.adapter(each) for each in adapters[: sizes.num_adapters]]
        self._options = args.engine_options(folder)
        text_only = dataclasses.replace(args, language_model_only=True)
        self._facts = _core.inspect_checkpoint(text_only.engine_options(folder), [], False)
        if self._facts.problems:
            raise CheckpointError(self._facts.problems[0].message)
        if "generate" not in (names := tasks.task_names(self._facts.tasks)):
            purpose = tasks.purpose(names, len(self._facts.pooling.labels))
            raise OptionError(
                f"The workloads generate text, but this model {purpose}. To time it, point your "
                "own client or `vllm bench serve` at `graft serve`."
            )
        if self._facts.max_model_len < MIN_CONTEXT:
            raise OptionError(
                f"The workloads need a context of {MIN_CONTEXT} tokens, but this one has "
                f"{self._facts.max_model_len}. Raise --max-model-len."
            )
        self.gpu = self._find_gpu() if self._facts.gpu_name else None
        if self.gpu is None:
            self._options.device = "cpu"
            if (args.device or "").startswith("cuda"):
                logger.warning("No GPU can be used, so this times the CPU. `graft check` says why.")

    def _find_gpu(self) -> str | None:
        """Starts an engine, which is the only way to learn whether the model fits on the GPU."""
        info = _on_engine_cpus(lambda: _core.Engine(self._options)).info
        for warning in info.warnings:
            logger.warning("%s", warning)
        return info.gpu_name or None

    def add_random_adapters(self, folder: Path) -> None:
        rank = min(_RANK, self._args.max_lora_rank or _RANK)
        for index in range(self._wanted_sizes.num_adapters):
            self._adapters.append(folder / adapter_name(index))
            try:
                write_random_adapter(self._adapters[-1], self._facts.linears, rank, seed=index)
            except OSError as error:
                raise OptionError(
                    f"{folder}: adapters cannot be written: {error.strerror}. Set TMPDIR to a "
                    "folder with more room, or give --lora-modules."
                ) from error

    @property
    def name(self) -> str:
        return os.fspath(self._args.model)

    @property
    def sizes(self) -> Sizes:
        sizes, most_logprobs = self._wanted_sizes, self._args.max_logprobs
        num_logprobs = min(sizes.num_logprobs, self._facts.vocab_size)
        return dataclasses.replace(
            sizes.within(self._facts.max_model_len),
            num_adapters=len(self._adapters),
            num_logprobs=num_logprobs if most_logprobs < 0 else min(num_logprobs, most_logprobs),
            vocab_size=min(sizes.vocab_size, self._facts.vocab_size),
        )

    @property
    def program(self) -> Graft:
        secrets = {"HF_TOKEN": self._args.hf_token} if self._args.hf_token else {}
        # Every server must run where the limits were measured.
        variables = secrets | {"GRAFT_DEVICE": "cuda" if self.gpu else "cpu"}
        return Graft(self.name, list(_flags_of(self._args)), self._adapters, variables)

    @cached_property
    def limits(self) -> Limits | None:
        """None with ranks or replicas, since only this process's limits can be measured."""
        return self.measure_limits()

    def measure_limits(self) -> Limits | None:
        if self._options.tensor_parallel_size * self._options.data_parallel_size != 1:
            return None
        found = _on_engine_cpus(lambda: _core.measure_limits(self._options))
        if found.gpu_name != (self.gpu or ""):  # another program has taken the GPU's memory
            return None
        return Limits(*(getattr(found, field.name) for field in dataclasses.fields(Limits)))

    def ceiling(self, workload: Workload, limits: Limits | None) -> float | None:
        plan = workload.plan(self.sizes)
        return ceiling(plan, self._work, limits) if plan and limits else None

    @cached_property
    def _work(self) -> _core.ModelWork:
        return _on_engine_cpus(lambda: _core.count_work(self._options, self._adapters))


def _flags_of(args: EngineArgs) -> Iterator[str]:
    """The command-line flags that reproduce `args`, without the model and secrets."""
    defaults = EngineArgs(args.model).shown()
    for name, value in args.shown().items():
        flag = name.replace("_", "-")
        if value == defaults.get(name):
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from [f"--{flag}", *value]
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _on_engine_cpus(work: Callable[[], _Result]) -> _Result:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bind_this_thread).result()
        return pool.submit(work).result()
