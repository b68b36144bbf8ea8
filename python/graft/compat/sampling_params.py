from graft.structured.params import GuidedDecodingParams, StructuredOutputsParams
from graft.types.beam_search import BeamSearchParams
from graft.types.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
