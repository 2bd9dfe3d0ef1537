"""How often runs of one, two and three tokens occur in two sets."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from diffuse import kinds
from diffuse.errors import UserError

METRICS = {"unigram_error": 1, "bigram_error": 2, "trigram_error": 3}


def check_suits(kind: kinds.Kind, metrics: Sequence[str]) -> None:
    """The numbers of tokens are names, so no distance between them means anything."""
    is_tokens = isinstance(kind, kinds.Tokens)
    for name in (name for name in metrics if (name in METRICS) != is_tokens):
        raise UserError(
            f"{name} has no meaning for {type(kind).__name__}. Use {', '.join(kind.metrics)}."
        )


def errors(
    real: Iterable[np.ndarray], fake: Iterable[np.ndarray], metrics: Sequence[str]
) -> dict[str, float]:
    """Returns the total variation distances: 0 for the same frequencies, and 1 for none shared."""
    found = {}
    for name, a, b in zip(metrics, _counts(real, metrics), _counts(fake, metrics), strict=True):
        totals = a.total(), b.total()
        found[name] = sum(abs(a[run] / totals[0] - b[run] / totals[1]) for run in a | b) / 2
    return found


def _counts(
    batches: Iterable[np.ndarray], metrics: Sequence[str]
) -> list[collections.Counter[int]]:
    counters = [collections.Counter[int]() for _ in metrics]
    for batch in batches:
        for name, counter in zip(metrics, counters, strict=True):
            size = min(METRICS[name], batch.shape[1])
            runs = np.lib.stride_tricks.sliding_window_view(batch, size, axis=1)
            counter.update((runs @ kinds.LARGEST_VOCABULARY ** np.arange(size)).ravel().tolist())
    return counters
