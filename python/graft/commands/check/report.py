"""The report of `graft check`. The fields are also its JSON output. None means not measured."""

from dataclasses import dataclass, field

from graft.commands.check.findings import Finding


@dataclass(frozen=True)
class FormatGroup:
    format: str
    num_parameters: int
    modules: dict[str, int]  # how many there are of each kind, such as q_proj


@dataclass(frozen=True)
class Skipped:
    reason: str
    num_tensors: int
    first: str


@dataclass
class Memory:
    stored_bytes: int
    sequence_bytes: int  # the cache for one sequence of max_model_len
    available_bytes: int
    loaded_bytes: int | None = None
    gpu: str | None = None  # the GPU that a server would try first
    gpu_available_bytes: int | None = None


@dataclass(frozen=True)
class Pooler:
    """Of the default task. An embedder has no labels, and a classifier no embedding size."""

    modes: list[str]  # empty for a task by token
    embedding_size: int | None
    normalizes: bool | None
    labels: list[str]  # "" where an adapter does not name one
    activation: str | None
    prompts: dict[str, str]
    default_prompt_name: str | None


@dataclass(frozen=True)
class Checkpoint:
    family: str
    vocab_size: int
    max_model_len: int
    formats: list[FormatGroup]
    skipped: list[Skipped]
    assumed: list[str]
    memory: Memory
    tasks: list[str]  # the default first
    pooling: Pooler | None


@dataclass(frozen=True)
class Sense:
    perplexity: float
    chance: int  # the perplexity of guessing
    num_tokens: int


@dataclass(frozen=True)
class Retrieval:
    """Each built-in question ranks the answers to all of them."""

    num_right: int
    num_questions: int


@dataclass(frozen=True)
class Difference:
    """Between two runs of a pooling task on one input."""

    cosine: float | None = None  # of embeddings; the lowest, if each token has one
    label_agreement: float | None = None  # the share of rows with the same likeliest label
    max_logit_change: float | None = None


@dataclass(frozen=True)
class FastPath:
    instruction_set: str
    kl: float | None  # None if either path's output is not finite, or the model pools
    errors: dict[str, float]  # by stage, relative to the size of the stage's contribution
    first_departure: str | None
    difference: Difference | None = None  # from the reference, if the model pools


@dataclass
class Adapter:
    name: str
    path: str
    rank: int | None = None
    lora_modules: dict[str, int] = field(default_factory=dict)  # as in FormatGroup
    replaced_modules: dict[str, int] = field(default_factory=dict)
    num_labels: int | None = None  # of a score head
    kl: float | None = None  # against the model without the adapter
    perplexity: float | None = None
    is_rescaled: bool | None = None
    rebase_note: str | None = None
    tasks: list[str] = field(default_factory=list)
    pooling: Pooler | None = None
    difference: Difference | None = None  # from the model without it, if both have the same task
    retrieval: Retrieval | None = None


@dataclass
class Report:
    model: str
    is_static: bool
    findings: list[Finding] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    sense: Sense | None = None
    fast_path: FastPath | None = None
    adapters: list[Adapter] = field(default_factory=list)
    retrieval: Retrieval | None = None

    @property
    def verdict(self) -> str:
        severities = {finding.severity for finding in self.findings}
        return "error" if "error" in severities else "warning" if severities else "ok"

    def has_errors(self, adapter: str | None = None) -> bool:
        """Whether `adapter` has errors, or the model itself if `adapter` is None."""
        return any(f.severity == "error" and f.adapter == adapter for f in self.findings)
