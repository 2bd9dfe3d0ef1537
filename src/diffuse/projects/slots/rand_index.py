"""The adjusted Rand index: how well two segmentations agree on which pixels belong together."""

import numpy as np
from jaxtyping import Integer


def adjusted_rand_index(
    true: Integer[np.ndarray, "*pixels"], predicted: Integer[np.ndarray, "*pixels"]
) -> float:
    """Equation 5 of Hubert and Arabie (1985). It is 1 for the same partition, and 0 by chance."""
    rows = np.unique(true.ravel(), return_inverse=True)[1]
    columns = np.unique(predicted.ravel(), return_inverse=True)[1]
    both = np.unique(rows * len(columns) + columns, return_counts=True)[1]
    together, in_true, in_predicted = (
        int((counts * (counts - 1)).sum())
        for counts in (both, np.bincount(rows), np.bincount(columns))
    )
    expected = in_true * in_predicted / max(len(rows) * (len(rows) - 1), 1)
    most = (in_true + in_predicted) / 2
    return (together - expected) / (most - expected) if most != expected else 1.0


def foreground_ari(
    true: Integer[np.ndarray, "*pixels"], predicted: Integer[np.ndarray, "*pixels"]
) -> float:
    """The index of one image over the pixels whose true id is not 0, the background."""
    return adjusted_rand_index(true[true != 0], predicted[true != 0])
