"""Checks one adapter: first its files, and then what it does to a loaded model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graft import _core
from graft.commands.check.describe import describe_pooling, kinds
from graft.commands.check.findings import Finding, finding_of
from graft.commands.check.probe import Probe, difference, probe
from graft.commands.check.reading import NotFiniteError, Passage, Reading, read
from graft.commands.check.report import Adapter
from graft.commands.check.vocabulary import vocabulary_findings
from graft.errors import GraftError
from graft.runtime.model import Model
from graft.runtime.tasks import task_names
from graft.types.inputs import Prompt

_NO_EFFECT_KL = 1e-6
_NO_EFFECT_SIZE = 1e-6


@dataclass
class AdapterCheck:
    entry: Adapter  # the report's entry, which the methods fill in
    folder: Path
    facts: _core.AdapterFacts
    prompt: Prompt | None = None  # that on_model() has pooled with it

    def of_files(self) -> Iterator[Finding]:
        facts, entry = self.facts, self.entry
        if facts.problems:
            yield from (finding_of(each, entry.path, entry.name) for each in facts.problems)
            return
        entry.rank = facts.rank
        entry.lora_modules = kinds(facts.lora_modules)
        entry.replaced_modules = kinds(facts.replaced_modules)
        entry.tasks, entry.pooling = list(task_names(facts.tasks)), describe_pooling(facts)
        for warning in facts.warnings:
            yield self._finding("adapter-config", warning)
        if not facts.tasks:
            yield self._finding(
                "adapter-no-effect",
                "Neither it nor the model has a classification head, so no request can use it. "
                "Leave out --convert classify, or save it with its head.",
            )
        if facts.is_untrained:
            yield self._finding(
                "adapter-no-effect",
                "Its LoRA is zero in every module, as before training. It was never trained, or "
                "was saved from a sharded run without gathering its weights. Save it again.",
            )

    def without_fit(self, checkpoint: _core.CheckpointFacts, cause: str) -> Iterator[Finding]:
        """Findings on rescaling when no channel scales are fitted. `cause` names the flag."""
        if not checkpoint.may_be_rescaled:
            self.entry.is_rescaled = False
        elif checkpoint.is_awq:
            yield self._finding(
                "adapter-maybe-rescaled",
                "AWQ rescales channels, so an adapter that was trained on the original model sees "
                f"other inputs here. Check again without {cause} to find out.",
            )

    def on_model(self, model: Model, base: Reading | Probe | None) -> Iterator[Finding]:
        """`base` is what the model gave without it, or None if the model has no task."""
        try:
            with model.adapters.add(self.entry.name, str(self.folder)) as lease:
                adapter = lease.adapter()
                if adapter.text.tokenizer is not model.tokenizer:
                    size = adapter.handle.vocab_size
                    yield from vocabulary_findings(
                        adapter.text.tokenizer, size, (), self.entry.name
                    )
                if model.args.lora_rebase != "off":
                    yield from self._of_rescaling(model)
                if self.entry.pooling:
                    self.entry.num_labels = adapter.handle.num_labels or None
                    yield from self._of_values(probe(model.with_adapter(lease)), base)
                elif isinstance(base, Reading):
                    yield from self._of_effect(model, adapter.handle, base)
        except NotFiniteError:
            yield self._finding(
                "output-not-finite",
                "With it, the output is not finite. Check lora_alpha in its config, and whether "
                "its training diverged.",
            )
        except GraftError as error:
            yield self._finding("refused", str(error))
        finally:
            model.adapters.remove(self.entry.name)

    def _of_rescaling(self, model: Model) -> Iterator[Finding]:
        (first,) = (each.first_read for each in model.adapters.listings())
        assert first is not None
        self.entry.rebase_note = first.rebase_note
        self.entry.is_rescaled = None if first.rebasing.is_unresolved else first.is_moved
        if first.rebasing.is_unresolved:
            yield self._finding("adapter-maybe-rescaled", first.rebase_note)
        elif first.is_moved:
            yield self._finding(
                "adapter-rescaled",
                "The quantizer rescaled the channels that this adapter was trained on. graft "
                "corrects for that as it loads; vLLM and PEFT do not. For them, write a corrected "
                "copy with `graft rebase`.",
            )

    def _of_values(self, own: Probe, base: Reading | Probe | None) -> Iterator[Finding]:
        self.prompt, self.entry.retrieval = own.prompt, own.retrieval
        if not isinstance(base, Probe) or base.task != own.task:
            return
        self.entry.difference = difference(own.task, base.values, own.values)
        is_idle = self.entry.difference and np.allclose(own.values, base.values, 0, _NO_EFFECT_SIZE)
        if is_idle and not (self.facts.is_untrained or self.facts.invocation_tokens):
            yield self._finding(
                "adapter-no-effect",
                "It leaves the model's output on plain text as it was. Check lora_alpha in its "
                "config, and that these are the trained weights.",
            )
        if own.is_near_chance and base.retrieval and not base.is_near_chance:
            yield self._finding(
                "adapter-near-chance",
                "With it, the model no longer finds the answers to plain English questions. Unless "
                "it was trained for another task, check that it was trained on this model, and "
                "that lora_alpha is the one it was trained with.",
            )

    def _of_effect(self, model: Model, handle: _core.Adapter, base: Reading) -> Iterator[Finding]:
        # An activated LoRA (aLoRA) has no effect before its invocation tokens.
        passage = Passage(base.passage.context + self.facts.invocation_tokens, base.passage.text)
        passage = passage.fitted(min(handle.vocab_size, model.vocab_size), model.max_model_len)
        if not passage.context or not passage.text:
            return
        if passage != base.passage:
            base = read(model, passage)
        adapted = read(model, passage, handle)
        self.entry.kl, self.entry.perplexity = base.kl_of(adapted), adapted.perplexity
        is_for_text = {*self.entry.lora_modules, *self.entry.replaced_modules} != {"vision"}
        if self.entry.kl < _NO_EFFECT_KL and is_for_text and not self.facts.is_untrained:
            yield self._finding(
                "adapter-no-effect",
                f"It leaves the model's output on plain text as it was (KL {self.entry.kl:.1g}). "
                "Check lora_alpha in its config, and that these are the trained weights.",
            )
        if adapted.is_near_chance(model.vocab_size) and not base.is_near_chance(model.vocab_size):
            yield self._finding(
                "adapter-near-chance",
                f"It raises perplexity from {base.perplexity:,.1f} to {adapted.perplexity:,.0f}. "
                "Unless it was trained to give only labels, check that it was trained on this "
                "model, and that lora_alpha is the one it was trained with.",
            )

    def _finding(self, code: str, message: str) -> Finding:
        return Finding(code, self.entry.path, message, self.entry.name)
