"""A model's next-token distributions over a text, kept as the likeliest tokens of each position."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The mass outside the listed tokens is found by subtraction, and is noise below this.
MIN_REST = 1e-6

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Distributions:
    token_ids: NDArray[np.int32]  # [positions, top_k]
    logprobs: NDArray[np.float32]  # [positions, top_k]

    @classmethod
    def load(cls, path: Path) -> "Distributions":
        with np.load(path) as arrays:
            return cls(arrays["token_ids"], arrays["logprobs"])

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, token_ids=self.token_ids, logprobs=self.logprobs)
        partial.replace(path)

    def mean_mass(self) -> float:
        return float(np.exp(self.logprobs).sum(-1).mean())


def shared_logprobs(p: Distributions, q: Distributions) -> Iterator[tuple[Vector, Vector]]:
    """Yields, for each position, both sides' logprobs of the tokens that both list."""
    rows = zip(p.token_ids, p.logprobs, q.token_ids, q.logprobs, strict=True)
    for p_ids, p_logprobs, q_ids, q_logprobs in rows:
        _, in_p, in_q = np.intersect1d(p_ids, q_ids, assume_unique=True, return_indices=True)
        yield p_logprobs[in_p].astype(np.float64), q_logprobs[in_q].astype(np.float64)


def largest_difference(p: Distributions, q: Distributions) -> float:
    differences = [np.abs(a - b).max() if len(a) else np.inf for a, b in shared_logprobs(p, q)]
    return float(np.max(differences))


def with_rest(logprobs: Vector) -> Vector:
    return np.append(logprobs, np.log(max(1 - np.exp(logprobs).sum(), MIN_REST)))


def mean_kl(p: Distributions, q: Distributions) -> float:
    """Returns the mean KL(p || q) in nats, with all tokens that a side leaves out counted as one.

    Merging tokens can only lower a KL, so this is exact for whole vocabularies and else a bound.
    """
    pairs = ((with_rest(a), with_rest(b)) for a, b in shared_logprobs(p, q))
    # The last term sums to zero, and cancels the error of each side's float32 normalization.
    return float(np.mean([np.sum(np.exp(a) * (a - b + np.expm1(b - a))) for a, b in pairs]))
