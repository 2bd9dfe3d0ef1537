"""Keeps a small data set's decoded examples in memory, so that each is decoded once."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from diffuse.data.dataset import Dataset, Examples, Reader

MAX_BYTES = 2**30


def fits(dataset: Dataset) -> bool:
    """Whether all of its examples, decoded, take at most `MAX_BYTES`."""
    specs = dataset.stored.spec.values()
    size = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    return len(dataset) * size <= MAX_BYTES


def cached(dataset: Dataset) -> Dataset:
    """Returns the same examples, each kept from its first read on, if they are slow and fit."""
    if not dataset.reader.decodes or dataset.reader.stores_flips or not fits(dataset):
        return dataset
    if dataset.recording and dataset.recording.length > 1:
        return dataset  # Windows overlap, so their readers keep steps.
    count, specs = len(dataset), dataset.stored.spec
    # The system gives these memory only as they are filled.
    kept = {field: np.empty((count, *spec.shape), spec.dtype) for field, spec in specs.items()}
    is_kept = {field: np.zeros(count, bool) for field in specs}

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        # Two threads may decode the same row. They write the same values, so no lock is needed.
        is_whole = np.logical_and.reduce([is_kept[field][rows] for field in fields])
        if not is_whole.all():
            missing = np.unique(rows[~is_whole])
            for field, values in dataset.read(missing, fields=fields).items():
                kept[field][missing] = values
                is_kept[field][missing] = True
        return {field: kept[field][rows] for field in fields}

    return dataclasses.replace(
        dataset, reader=Reader(count, tuple(specs), read), rows=None, recording=None
    )
