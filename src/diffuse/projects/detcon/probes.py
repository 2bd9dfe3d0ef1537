"""How well simple classifiers read labels from frozen features."""

import warnings
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer, Real


class Labelled(NamedTuple):
    features: Real[np.ndarray, "_rows width"]
    labels: Integer[np.ndarray, " _rows"]


def linear_accuracy(train: Labelled, test: Labelled) -> float:
    """Fits logistic regression to the standardised training features, and scores it on `test`."""
    from sklearn import exceptions, linear_model, pipeline, preprocessing  # Slow to import.

    regression = linear_model.LogisticRegression(max_iter=500)
    probe = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        return float(probe.fit(*train).score(*test))


def neighbour_accuracy(train: Labelled, test: Labelled, k: int) -> float:
    """Lets the `k` training examples nearest in angle vote, after standardising the features."""
    from sklearn import neighbors, pipeline, preprocessing

    vote = neighbors.KNeighborsClassifier(min(k, len(train.labels)), metric="cosine")
    probe = pipeline.make_pipeline(preprocessing.StandardScaler(), vote)
    return float(probe.fit(*train).score(*test))


def nearest(
    train: Real[np.ndarray, "rows width"], queries: Real[np.ndarray, "queries width"], k: int
) -> Integer[np.ndarray, "queries neighbours"]:
    """Returns the rows of `train` that would vote for each query, nearest first."""
    from sklearn import neighbors, preprocessing

    scale = preprocessing.StandardScaler().fit(train).transform
    search = neighbors.NearestNeighbors(n_neighbors=min(k, len(train)), metric="cosine")
    return search.fit(scale(train)).kneighbors(scale(queries), return_distance=False)
