"""What a beam search takes and returns."""

from dataclasses import dataclass

from graft.errors import InvalidRequestError
from graft.types.inputs import PromptType
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import PositionLogprobs
from graft.types.sampling_params import (
    INT32_MAX,
    MAX_LOGPROB_TOKEN_IDS,
    SamplingParams,
    StructuredOutputsParams,
    checked_integer,
    checked_real,
)

MAX_BEAM_WIDTH = 64
_MAX_LENGTH_PENALTY = 20.0  # any length to this power is finite

# These would change the result, and a search does not apply them.
_UNSUPPORTED = (
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "stop",
    "logit_bias",
    "bad_words",
    "prompt_logprobs",
    "logprob_token_ids",
    "structured_outputs",
    "thinking_token_budget",
    "repetition_detection",
)


@dataclass(kw_only=True)
class BeamSamplingParams(SamplingParams):
    """Makes a generation's choices the `n` best beams, best first, in place of `n` samples.

    Nothing is drawn at random, so the temperature, the filters and the seed have no effect.
    """

    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        self.temperature = 1.0  # at 0, `n` would have to be 1
        checked_integer("n", self.n, 1, MAX_BEAM_WIDTH)
        super().__post_init__()
        self.length_penalty = checked_real(
            "length_penalty", self.length_penalty, -_MAX_LENGTH_PENALTY, _MAX_LENGTH_PENALTY
        )
        for name in _UNSUPPORTED:
            if getattr(self, name) not in (getattr(SamplingParams, name), [], {}):
                raise InvalidRequestError(
                    f"{name} cannot be used with beam search. Leave it out.", name
                )
        if len(self.allowed_token_ids or ()) > MAX_LOGPROB_TOKEN_IDS:
            raise InvalidRequestError(
                f"With beam search, allowed_token_ids holds at most {MAX_LOGPROB_TOKEN_IDS} ids.",
                "allowed_token_ids",
            )


@dataclass
class BeamSearchParams:
    """The fields mean what they mean in vLLM. A bad value raises ValueError at construction."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # no effect: beams are ranked by the model's own logprobs
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # no effect: a sequence keeps its end token
    structured_outputs: StructuredOutputsParams | None = None  # refused
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self.as_sampling(max_logprobs=0)

    def as_sampling(self, max_logprobs: int) -> BeamSamplingParams:
        width = checked_integer("beam_width", self.beam_width, 1, MAX_BEAM_WIDTH)
        return BeamSamplingParams(
            n=width,
            max_tokens=checked_integer("max_tokens", self.max_tokens, 1, INT32_MAX),
            ignore_eos=self.ignore_eos,
            length_penalty=self.length_penalty,
            structured_outputs=self.structured_outputs,
            allowed_token_ids=self.allowed_token_ids,
            logprobs=min(2 * width, max_logprobs),
        )


@dataclass(slots=True)
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt. `logprobs` covers only what follows it."""

    orig_prompt: PromptType
    tokens: list[int]
    logprobs: list[PositionLogprobs]
    lora_request: AnyLoRA | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first
