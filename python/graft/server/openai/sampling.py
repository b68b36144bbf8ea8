"""Decodes the sampling fields that chat and completions share into SamplingParams."""

from graft.checkpoint.generation_config import SamplingDefaults
from graft.server.openai.protocol import GenerationRequest, SamplingFields
from graft.types.beam_search import BeamSamplingParams
from graft.types.sampling_params import RepetitionDetectionParams, SamplingParams


def decode_sampling(
    request: GenerationRequest, defaults: SamplingDefaults, **route_fields: object
) -> SamplingParams:
    """`route_fields` are the parameters whose form differs by route. None means unset."""
    given = {name: getattr(request, name) for name in SamplingFields.model_fields}
    if detection := request.repetition_detection:
        given["repetition_detection"] = RepetitionDetectionParams(**detection.model_dump())
    given |= {"structured_outputs": request.constraint(), **route_fields}
    given = {name: value for name, value in given.items() if value is not None}
    params: SamplingParams
    if request.use_beam_search:  # the model's other defaults are for sampling
        given = {"max_tokens": defaults.values.get("max_tokens"), **given}
        params = BeamSamplingParams(length_penalty=request.length_penalty, **given)
    else:
        params = SamplingParams(**{"max_tokens": None, **defaults.values, **given})
    if cap := defaults.max_tokens_cap:
        params.max_tokens = min(params.max_tokens or cap, cap)
        params.min_tokens = min(params.min_tokens, cap)
    return params
