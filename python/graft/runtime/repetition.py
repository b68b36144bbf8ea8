"""Notices when a sample has begun to repeat itself."""

from collections import deque

from graft.types.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._min_count = params.min_count
        self._recent = deque[int](maxlen=params.max_pattern_size)
        # For each pattern size, how many trailing tokens satisfy token[i] == token[i - size].
        sizes = range(max(1, params.min_pattern_size), params.max_pattern_size + 1)
        self._runs = dict.fromkeys(sizes, 0)

    def push(self, token_id: int) -> bool:
        recent = self._recent
        self._runs = {
            size: run + 1 if size <= len(recent) and recent[-size] == token_id else 0
            for size, run in self._runs.items()
        }
        recent.append(token_id)
        return any(run >= size * (self._min_count - 1) for size, run in self._runs.items())
