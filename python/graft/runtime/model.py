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
from graft.checkpoint.generation_config import SamplingDefaults
from graft.images.loader import ImageLoader
from graft.parsers import REASONING_FORMATS, ReasoningFormat

if TYPE_CHECKING:
    from graft.text.chat_template import ChatTemplate
    from graft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    engine: _core.Engine
    tokenizer: "Tokenizer"
    chat_template: "ChatTemplate"
    adapters: AdapterStore
    defaults: SamplingDefaults
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    args: EngineArgs
    folder: Path  # of the checkpoint
    images: ImageLoader
    # Set in the model as one adapter's requests see it. They get the weights from the lease when
    # they are submitted, so nothing that outlives them keeps the adapter in memory.
    lease: Lease | None = None
    labels: Labels | None = None

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.args.reasoning_parser or "")

    def with_adapter(self, lease: Lease) -> "Model":
        """Waits until the adapter has been read."""
        adapter = lease.adapter()
        return dataclasses.replace(
            self,
            tokenizer=adapter.text.tokenizer,
            chat_template=adapter.text.chat_template,
            vocab_size=adapter.handle.vocab_size,
            lease=lease,
            labels=adapter.labels,
        )
