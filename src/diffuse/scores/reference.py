"""The real side of a comparison: opened from what the user names, and cached."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from diffuse import files
from diffuse.data import Dataset, open_dataset
from diffuse.errors import UserError
from diffuse.pretrained.extractors import Extractor
from diffuse.progress import say
from diffuse.scores.extraction import ImageStream, extract
from diffuse.scores.statistics import FORMAT_VERSION, Statistics, read_statistics

# The moments cover every image. The scores that need single rows get at most this many, so that
# memory stays flat on a set as large as ImageNet.
MOST_KEPT_FEATURES = 50_000


def open_reference(spec: str, **options: Any) -> Statistics | Dataset:
    """Opens saved statistics or features, or else images, with `open_dataset`'s options."""
    return read_statistics(spec) or open_dataset(spec, **options)


def real_statistics(
    dataset: Dataset, extractor: Extractor, count: int | None = None, seed: int = 0
) -> Statistics:
    """Returns the statistics of a data set, or of a seeded `count` of its images."""
    samples, provenance = ImageStream.of(dataset, count, seed), extractor.provenance
    key = {
        "format_version": FORMAT_VERSION,
        "data": dataset.info.fingerprint,
        "shape": dataset.info.image_shape,
        "subset": [samples.count, seed if samples.count < len(dataset) else None],
        "weights": provenance.weights_sha256,
        "preprocessing": provenance.preprocessing,
    }
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    with _alone(name):
        return _cached(files.cache_dir("statistics") / f"{name}.npz", samples, extractor)


@contextlib.contextmanager
def _alone(name: str) -> Iterator[None]:
    """Of a sweep's points that need the same statistics, one computes them and the rest wait."""
    path = files.cache_dir("locks") / name
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # Then each computes its own.
            if not files.is_remote(path):
                stack.enter_context(filelock.FileLock(path))
        yield


def _cached(path: epath.Path, samples: ImageStream, extractor: Extractor) -> Statistics:
    provenance = extractor.provenance
    try:
        if cached := read_statistics(path):
            # The same weights may have gone by another name when the entry was made.
            return dataclasses.replace(cached, provenance=provenance, origin="the real images")
    except UserError:
        say(f"Replacing the damaged cache entry {path}.")
    statistics = extract(samples, extractor, "real images", keep=MOST_KEPT_FEATURES, parts=1)
    try:
        statistics.save(path)
    except OSError as error:
        say(f"warning: The statistics were not cached ({error}). Set DIFFUSE_CACHE elsewhere.")
    return statistics


def with_features(statistics: Statistics, extractor: Extractor | None) -> Statistics:
    """Adds the features of an ADM reference batch's images. Its moments are never recomputed."""
    if statistics.features is not None or statistics.images_file is None or extractor is None:
        return statistics
    of_images = real_statistics(open_dataset(statistics.images_file), extractor)
    return dataclasses.replace(statistics, features=of_images.features)
