"""The Inception Score (arXiv 1606.03498, Section 4), exp(mean KL(p(y|x) ‖ p(y))), as a stream."""

import math

import numpy as np
from jaxtyping import Float, Real

from diffuse.scores.moments import deal


class InceptionScoreStream:
    """Takes `count` rows of logits in batches, and averages the score of chunks of them."""

    def __init__(self, count: int, chunk_size: int = 5000) -> None:
        # Chunks are of equal size, since a small last one would pull the average down.
        chunks = math.ceil(count / chunk_size)
        self._chunks = deal(count, math.ceil(count / chunks))
        self._sizes = np.bincount(self._chunks)
        self._entropy_sums = np.zeros(len(self._sizes))
        self._probability_sums: np.ndarray | float = 0.0
        self._done = 0

    def add(self, logits: Real[np.ndarray, "rows classes"]) -> None:
        from scipy import special  # It is slow to load, and every trainer imports this file.

        probabilities = special.softmax(logits.astype(np.float64), axis=1)
        chunks = self._chunks[self._done : self._done + len(logits)]
        self._done += len(logits)
        membership = np.eye(len(self._sizes))[:, chunks]
        self._entropy_sums += membership @ _entropy(probabilities)
        self._probability_sums += membership @ probabilities

    def result(self) -> float:
        # The mean divergence is the entropy of the mean less the mean of the entropies.
        marginal = self._probability_sums / self._sizes[:, None]
        return float(np.exp(_entropy(marginal) - self._entropy_sums / self._sizes).mean())


def _entropy(probabilities: Float[np.ndarray, "rows classes"]) -> Float[np.ndarray, " rows"]:
    from scipy import special

    return special.entr(probabilities).sum(axis=1)
