"""Random weights that depend only on a name, so that every format gets the same ones."""

import zlib

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def random_matrix(seed: str, shape: tuple[int, int]) -> Floats:
    """Returns values of deviation 0.02, which keeps every activation near 1 behind a unit norm."""
    values = np.random.default_rng(zlib.crc32(seed.encode())).random(shape, dtype=np.float32)
    values -= 0.5
    values *= 0.02 * 12**0.5
    return values
