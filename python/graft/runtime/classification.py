"""One prompt's scores from an adapter's score head."""

from graft import _core
from graft.errors import InvalidRequestError
from graft.runtime.generation import Generation
from graft.runtime.model import Model
from graft.runtime.sampling import Sampling
from graft.types.inputs import Prompt
from graft.types.outputs import ClassificationOutput
from graft.types.sampling_params import SamplingParams


class Classification(Generation):
    """A generation with one choice and no output tokens, submitted and aborted like any other."""

    def __init__(
        self, model: Model, prompt: Prompt, *, use_activation: bool, priority: int = 0
    ) -> None:
        sampling = Sampling(model, SamplingParams(max_tokens=1, detokenize=False))
        super().__init__(sampling, prompt, priority)
        self._use_activation = use_activation
        self._logits: list[float] = []

    def record_prefill(self, output: _core.Output) -> None:
        super().record_prefill(output)
        self._logits = output.label_logits

    def output(self) -> ClassificationOutput:
        """The scores, which are empty if the engine failed the request."""
        labels, logits = self.model.labels, self._logits
        if not labels or not logits:
            return ClassificationOutput([], None)
        probs = labels.activate(logits) if self._use_activation else logits
        return ClassificationOutput(probs, labels.names[logits.index(max(logits))])

    def _check_task(self, model: Model) -> None:
        if not model.labels:
            raise InvalidRequestError(
                "Only an adapter with a score head (PEFT's SEQ_CLS) can classify. Name one.",
                "model",
            )

    def _engine_request(self) -> _core.Request:
        request = super()._engine_request()
        request.classify = True
        return request
