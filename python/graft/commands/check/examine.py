"""Runs the checks in order of their cost, and stops where an error makes the rest meaningless."""

import contextlib
import dataclasses
import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from graft import _core
from graft.args.engine import EngineArgs
from graft.base.gguf import SUFFIX
from graft.checkpoint.hub import is_hub_id
from graft.checkpoint.redirects import redirected
from graft.commands.check.adapters import AdapterCheck
from graft.commands.check.describe import describe_checkpoint, memory_findings, start_finding
from graft.commands.check.findings import Finding, finding_of
from graft.commands.check.portability import portability_findings
from graft.commands.check.probe import Probe, difference, probe, probed_prompt
from graft.commands.check.reading import NotFiniteError, Reading, passages, read
from graft.commands.check.report import Adapter, FastPath, Report, Sense
from graft.commands.check.sparse_copy import write_sparse_copy, write_sparse_gguf
from graft.commands.check.vocabulary import vocabulary_findings
from graft.errors import GraftError, HubError
from graft.runtime.loading import load_model, load_text_assets
from graft.runtime.model import Model
from graft.types.inputs import Prompt

# The reference backend is slow, and 40 tokens fill a kernel's tiles and two KV cache blocks.
_NUM_COMPARED_TOKENS = 40
_CPU_REMEDY = (
    "Try --no-int8-rounding, then GRAFT_ISA=portable. --dtype float32 is always right, and slow."
)
_GPU_REMEDY = "Try --dtype float32, which uses no tensor cores, then --device cpu."
_NOT_FINITE = (
    "The output is not finite on plain text, though every tensor is. If the fast path agrees with "
    "the reference, the weights overflow: use another copy of the model."
)


def examine(
    args: EngineArgs, adapters: Mapping[str, str], is_static: bool, progress: Callable[[str], None]
) -> Report:
    """Runs every check. `adapters` maps names to paths."""
    report = Report(os.fspath(args.model), is_static)
    report.adapters = [Adapter(name, path) for name, path in adapters.items()]
    examination = _Examination(args, report, progress)
    try:
        examination.run()
    except GraftError as error:
        code = "missing-file" if isinstance(error, HubError) else "refused"
        examination.add(Finding(code, report.model, str(error)))
    report.findings.sort(key=lambda finding: finding.severity)
    return report


class _Examination:
    def __init__(self, args: EngineArgs, report: Report, progress: Callable[[str], None]) -> None:
        self._args = dataclasses.replace(args, logprobs_mode="raw_logprobs")
        self._report = report
        self._progress = progress
        self._hub = args.hub()
        self._folder: Path | None = None
        self._is_on_gpu = False

    def add(self, *findings: Finding) -> None:
        """Adds findings, with the model's folder (long, and maybe temporary) cut from paths."""

        def short(text: str) -> str:
            if text == str(self._folder):
                return self._report.model
            return text.removeprefix(f"{home}/").replace(f" in {home}/", " in ")

        home = self._folder
        if home and home.suffix == SUFFIX:
            home = home.parent
        for finding in findings:
            message = short(finding.message.removeprefix(f"{self._folder}: "))
            finding = dataclasses.replace(finding, subject=short(finding.subject), message=message)
            self._report.findings.append(finding)

    def run(self) -> None:
        report = self._report
        self._progress("Reading the files")
        with self._checkpoint_folder() as self._folder:
            options = self._args.engine_options(self._folder)
            facts, checks = self._inspect(options)
            if report.checkpoint is None:
                return
            self.add(*portability_findings(facts))
            self._check_tokenizer(self._folder, facts)
        checks = [check for check in checks if not report.has_errors(check.entry.name)]
        if report.is_static:
            self.add(*memory_findings(report.checkpoint.memory))
        if report.is_static or self._args.lora_rebase == "off":
            cause = "--static" if report.is_static else "--lora-rebase off"
            self.add(*(found for check in checks for found in check.without_fit(facts, cause)))
        if report.is_static or report.has_errors():
            return
        prompt = self._run_engine(checks)
        gc.collect()  # free the engine before loading the model again
        self._compare_paths(options, prompt, checks)

    @contextlib.contextmanager
    def _checkpoint_folder(self) -> Iterator[Path]:
        name, revision = redirected(self._report.model), self._args.revision
        gguf = self._hub.remote_gguf(name, revision) if self._report.is_static else None
        is_remote = gguf or (is_hub_id(name) and not os.path.exists(name))
        if not (self._report.is_static and is_remote):
            yield self._args.fetch_model()
            return
        with tempfile.TemporaryDirectory(prefix="graft-check-") as folder:
            if gguf:
                files = gguf.files(with_projector=self._args.wants_own_projector)
                yield write_sparse_gguf(gguf.snapshot, files, Path(folder))
            else:
                write_sparse_copy(
                    self._hub.snapshot(name, revision),
                    Path(folder),
                    wants_mistral=self._hub.wants_mistral_weights,
                )
                yield Path(folder)

    def _inspect(
        self, options: _core.EngineOptions
    ) -> tuple[_core.CheckpointFacts, list[AdapterCheck]]:
        entries, folders = [], []
        for entry in self._report.adapters:
            try:
                folders.append(self._hub.adapter(entry.path))
                entries.append(entry)
            except HubError as error:
                self.add(Finding("missing-file", entry.path, str(error), entry.name))
        facts = _core.inspect_checkpoint(options, folders, not self._report.is_static)
        self.add(*(finding_of(problem, self._report.model) for problem in facts.problems))
        if facts.model_type:
            self._report.checkpoint = describe_checkpoint(facts)
        checks = list(map(AdapterCheck, entries, folders, facts.adapters))
        self.add(*(finding for check in checks for finding in check.of_files()))
        return facts, checks

    def _check_tokenizer(self, model: Path, facts: _core.CheckpointFacts) -> None:
        try:
            tokenizer = load_text_assets(self._args, model).base.tokenizer
        except GraftError as error:
            self.add(Finding("tokenizer-unreadable", "tokenizer", str(error)))
        else:
            ends = facts.eos_token_ids if _core.Task.GENERATE in facts.tasks else ()
            self.add(*vocabulary_findings(tokenizer, facts.vocab_size, ends))

    def _run_engine(self, checks: list[AdapterCheck]) -> Prompt | None:
        """Returns the input on which to compare the paths, if the model itself can take one."""
        self._progress("Loading the model")
        model = load_model(self._args)
        try:
            assert self._report.checkpoint is not None
            self._is_on_gpu = model.engine.info.device == "cuda"
            self._report.checkpoint.memory.loaded_bytes = model.engine.info.weight_bytes
            self.add(*map(start_finding, model.engine.info.warnings))
            self._progress("Reading the built-in text")
            base: Reading | Probe | None = None
            if model.tasks:
                base = self._read_text(model) if model.base_generates else self._probe(model)
            for check in checks if base or not model.tasks else ():
                self._progress(f"Trying the adapter {check.entry.name}")
                self.add(*check.on_model(model, base))
            if not model.base_generates:
                return probed_prompt(model) if model.tasks else None
            return next((Prompt(each.context + each.text) for each in passages(model)), None)
        finally:
            model.adapters.close()
            model.engine.stop()

    def _read_text(self, model: Model) -> Reading | None:
        try:
            readings = [read(model, passage) for passage in passages(model)]
        except NotFiniteError:
            self.add(Finding("output-not-finite", self._report.model, _NOT_FINITE))
            return None
        if not readings:
            raise GraftError("--max-model-len leaves no room for the built-in text. Raise it.")
        best = min(readings, key=lambda reading: reading.loss)
        self._report.sense = Sense(best.perplexity, model.vocab_size, len(best.steps))
        if best.is_near_chance(model.vocab_size):
            message = (
                f"Perplexity on plain English is {best.perplexity:,.0f}, where guessing gives "
                f"{model.vocab_size:,} and a sound model under 50. Check that the tokenizer and "
                "config.json are the model's own, then check the model that it was made from."
            )
            self.add(Finding("near-chance", self._report.model, message))
        return best

    def _probe(self, model: Model) -> Probe | None:
        try:
            found = probe(model)
        except NotFiniteError:
            self.add(Finding("output-not-finite", self._report.model, _NOT_FINITE))
            return None
        self._report.retrieval = found.retrieval
        if found.is_near_chance:
            message = (
                "Its embeddings match few plain English questions with their answers. Check that "
                "it was trained to embed, that the tokenizer is its own, and its pooling "
                "(--pooler-config)."
            )
            self.add(Finding("near-chance", self._report.model, message))
        return found

    def _compare_paths(
        self, options: _core.EngineOptions, prompt: Prompt | None, checks: list[AdapterCheck]
    ) -> None:
        """Compares the optimized kernels with the reference backend.

        An adapter is applied if there is one, since adapters have kernels of their own.
        """
        self._progress("Holding the fast path against the reference")
        plain = (c for c in checks if c.entry.kl is not None and not c.facts.replaced_modules)
        folder = next((check.folder for check in plain), None)
        assert self._report.checkpoint is not None
        if "generate" not in self._report.checkpoint.tasks:
            pooled = ((check.folder, check.prompt) for check in checks if check.prompt)
            folder, prompt = next(pooled, (None, prompt))
        if prompt is None:
            return
        if not self._is_on_gpu:  # the comparison could fit on a GPU that the engine did not fit on
            options.device = "cpu"
        tokens, types = (
            list(each[:_NUM_COMPARED_TOKENS]) for each in (prompt.token_ids, prompt.token_type_ids)
        )
        agreement = _core.compare_paths(options, tokens, folder, types)
        stages = ["embedding", *(f"layer {i}" for i in range(len(agreement.errors) - 2)), "head"]
        errors = dict(zip(stages, agreement.errors, strict=True))
        first = None if agreement.first_departure is None else stages[agreement.first_departure]
        kl, apart = agreement.kl if math.isfinite(agreement.kl) else None, None
        if width := agreement.num_values_per_row:
            paths = np.reshape([agreement.reference_values, agreement.fast_values], (2, -1, width))
            apart = difference(agreement.task.name.lower(), *paths)
        if agreement.task != _core.Task.GENERATE:
            kl = None
        self._report.fast_path = FastPath(agreement.instruction_set, kl, errors, first, apart)
        if first:
            remedy = _GPU_REMEDY if self._is_on_gpu else _CPU_REMEDY
            message = (
                f"Given the same input as the reference, the {agreement.instruction_set} kernels "
                f"are off by {errors[first]:.0%} here, which rounding does not explain. "
                f"{remedy} Please report it."
            )
            self.add(Finding("fast-path-departs", first, message))
