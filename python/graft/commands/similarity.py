"""The cosines of vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unit_rows(rows: NDArray[Any]) -> NDArray[np.float64]:
    """A row of zeros stays so."""
    wide = rows.astype(np.float64)
    units: NDArray[np.float64] = wide / np.maximum(np.linalg.norm(wide, axis=1)[:, None], 1e-300)
    return units


def cosines(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    """Of each row of `a` with the same row of `b`. Equal rows give exactly 1."""
    products = (unit_rows(a) * unit_rows(b)).sum(axis=1).clip(-1, 1)
    return np.where((a == b).all(axis=1), 1.0, products)
