"""Made-up images of any shape, for checking a config without its data."""

import re

import numpy as np

from diffuse.data import splits
from diffuse.data.dataset import Dataset, DatasetInfo, PixelSource, Query, digest
from diffuse.errors import UserError

_COUNT = 1024


def open_synthetic(spec: str, query: Query) -> Dataset:
    """Each image is noise around a brightness that depends on its class."""
    match = re.fullmatch(r"synthetic:([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?::(\d+))?", spec)
    if not match:
        raise UserError(f"Cannot read {spec!r}. Write it as in synthetic:32x32x3:10.")
    splits.require_train(query)
    height, width, channels, class_count = (int(number or 0) for number in match.groups())
    shape = query.shape((height, width, channels))
    labels = np.arange(max(_COUNT, class_count), dtype=np.int32) % max(class_count, 1)

    def read_images(indices: np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *shape), np.uint8)
        for place, index in enumerate(indices.tolist()):
            noise = np.random.default_rng(index).integers(64, size=shape, dtype=np.uint8)
            images[place] = noise + 192 * int(labels[index]) // max(class_count - 1, 1)
        return images

    names = tuple(map(str, range(class_count)))
    info = DatasetInfo(spec, shape, names, digest("synthetic", shape, class_count))
    return Dataset(PixelSource(read_images, labels, decodes=False), info)
