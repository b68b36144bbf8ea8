"""The KL divergence of two distributions of which only the likeliest tokens are known."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np

_Token = TypeVar("_Token", bound=Hashable)

# The mass outside the listed tokens is found by subtraction, and is noise below this.
_MIN_REST = 1e-6


def kl_divergence(p: Mapping[_Token, float], q: Mapping[_Token, float]) -> float:
    """KL(p || q) in nats, from logprobs: exact for whole vocabularies, and else a lower bound.

    Unlisted tokens count as one, and merging tokens can only lower a KL. A token that only p lists
    joins them, unless that would make it likelier under q than the last token that q lists.
    """
    shared = [token for token in p if token in q]
    log_p, log_q = [p[token] for token in shared], [q[token] for token in shared]
    rest_p, rest_q = (max(1 - np.exp(side).sum(), _MIN_REST) for side in (log_p, log_q))
    ceiling = min(q.values())
    for logprob in sorted((p[token] for token in p if token not in q), reverse=True):
        if logprob + np.log(rest_q / rest_p) <= ceiling:
            break
        log_p.append(logprob)
        log_q.append(ceiling)
        rest_p = max(rest_p - np.exp(logprob), _MIN_REST)
        rest_q = max(rest_q - np.exp(ceiling), _MIN_REST)
    a, b = np.array([*log_p, np.log(rest_p)]), np.array([*log_q, np.log(rest_q)])
    # The last two terms sum to zero, and cancel the error of each side's float32 normalization.
    return max(float(np.sum(np.exp(a) * (a - b) + np.exp(b) - np.exp(a))), 0.0)
