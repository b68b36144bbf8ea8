"""An engine together with everything that turns text into its requests."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graft import _core
from graft.adapters.labels import Labels
from graft.adapters.residency import Lease
from graft.adapters.store import AdapterStore
from graft.args.engine import EngineArgs
from graft.base.files import Json
from graft.checkpoint.generation_config import SamplingDefaults
from graft.errors import InvalidRequestError
from graft.images.loader import ImageLoader
from graft.parsers import REASONING_FORMATS, ReasoningFormat
from graft.parsers.detection import AUTO, BY_TEMPLATE, CheckpointFormats
from graft.runtime import tasks
from graft.runtime.activity import Activity

if TYPE_CHECKING:
    from graft.text.chat_template import ChatTemplate
    from graft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    engine: _core.Engine
    tokenizer: "Tokenizer"
    chat_template: "ChatTemplate"
    formats: CheckpointFormats
    adapters: AdapterStore
    defaults: SamplingDefaults
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    args: EngineArgs
    folder: Path  # of the checkpoint
    images: ImageLoader
    activity: Activity
    tasks: tuple[str, ...]  # the first is what it is for
    pooling: _core.PoolingInfo
    base_generates: bool
    # Set if sentence-transformers lays out each input with the chat template.
    saved_template_variables: Json | None
    # Set by with_adapter(). A request takes the weights from the lease only when it is submitted,
    # so objects that outlive the request do not keep the adapter in memory.
    lease: Lease | None = None
    labels: Labels | None = None  # of the adapter's own score head
    adapter_version: str | None = None

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """The format that the flag names, or else the checkpoint's."""
        if self.args.reasoning_parser in (None, AUTO, BY_TEMPLATE):
            return self.formats.reasoning
        return REASONING_FORMATS.get(self.args.reasoning_parser or "")

    def world_size(self, *, with_replicas: bool = True) -> int:
        """The number of ranks."""
        num_replicas = self.engine.info.num_replicas if with_replicas else 1
        return (self.args.tensor_parallel_size or 1) * num_replicas

    @property
    def purpose(self) -> str:
        """Ends the sentence "This model ..."."""
        return tasks.purpose(self.tasks, len(self.pooling.labels))

    def require(self, task: str) -> None:
        if task not in self.tasks:
            raise self.refusal(task)

    def pooling_task(self, wanted: str | None) -> str:
        """Checks the task that a request names. None is the one that the model is for."""
        task = wanted or next((one for one in self.tasks if one != "generate"), "embed")
        self.require(task)
        return task

    def refusal(self, task: str) -> InvalidRequestError:
        return tasks.refusal(task, "adapter" if self.lease else "model", self.purpose)

    def with_adapter(self, lease: Lease) -> "Model":
        """This model as the leased adapter's requests see it. Blocks until the adapter is read."""
        adapter = lease.adapter()
        pooling, tokenizer = adapter.handle.pooling, adapter.text.tokenizer
        return dataclasses.replace(
            self,
            tokenizer=tokenizer.lowercased if pooling.do_lower_case else tokenizer,
            chat_template=adapter.text.chat_template,
            formats=adapter.text.formats,
            vocab_size=adapter.handle.vocab_size,
            lease=lease,
            labels=adapter.labels,
            tasks=tasks.task_names(adapter.handle.tasks),
            pooling=pooling,
            adapter_version=adapter.handle.version,
        )
