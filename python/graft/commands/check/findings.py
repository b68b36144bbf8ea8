"""What `graft check` can find. Scripts depend on the codes, so none is ever renamed."""

from dataclasses import dataclass, field

from graft import _core

ERRORS = (
    "missing-file",
    "truncated-file",
    "corrupt-file",
    "invalid-config",
    "unsupported",
    "missing-tensor",
    "extra-tensor",
    "config-mismatch",
    "invalid-tensor",
    "not-finite",
    "gptq-version",
    "tokenizer-unreadable",
    "tokenizer-mismatch",
    "output-not-finite",
    "fast-path-departs",
    "adapter-mismatch",
    "refused",
)
WARNINGS = (
    "head-tying",
    "servers-differ",
    "tokenizer-doubtful",
    "memory",
    "device",
    "near-chance",
    "adapter-no-effect",
    "adapter-near-chance",
    "adapter-rescaled",
    "adapter-maybe-rescaled",
    "adapter-config",
)


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str = field(init=False)
    subject: str  # a file, tensor, config key or layer
    message: str  # the cause, and what to do
    adapter: str | None = None

    def __post_init__(self) -> None:
        assert self.code in ERRORS + WARNINGS, self.code
        object.__setattr__(self, "severity", "error" if self.code in ERRORS else "warning")


def finding_of(problem: _core.Problem, source: str, adapter: str | None = None) -> Finding:
    """Converts an engine's problem. `source` is the subject if the problem names none."""
    code = problem.fault.name.lower().replace("_", "-")
    if problem.fault == _core.Fault.OTHER:
        code = "refused"
    elif problem.subject.endswith("model_type"):
        code = "unsupported"
    elif adapter and code in ("config-mismatch", "extra-tensor"):
        code = "adapter-mismatch"
    others = f" The same goes for {problem.count - 1:,} more." if problem.count > 1 else ""
    return Finding(code, problem.subject or source, problem.message + others, adapter)
