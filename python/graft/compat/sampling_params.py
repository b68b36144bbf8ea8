from graft.structured.params import GuidedDecodingParams, StructuredOutputsParams
from graft.types.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams

__all__ = [
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
