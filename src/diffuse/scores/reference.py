"""The real side of a comparison: opened from what the user names, and cached."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import TypedDict, Unpack

from etils import epath

from diffuse.data import Dataset, MissingSplitError, open_dataset
from diffuse.errors import UserError
from diffuse.pretrained.extractors import Extractor
from diffuse.scores import cache
from diffuse.scores.extraction import ImageStream, extract
from diffuse.scores.statistics import FORMAT_VERSION, Statistics, read_statistics
from diffuse.utils.progress import warn

# The moments cover every image. The scores that need single rows get at most this many, so that
# memory stays flat on a set as large as ImageNet.
MOST_KEPT_FEATURES = 50_000


class Reading(TypedDict, total=False):
    """Options of `open_dataset`."""

    image_size: int | tuple[int, int] | None
    channels: int | None
    on_error: str
    floats: bool
    extra_fields: tuple[str, ...]
    label_column: str | None
    white: float | None
    all_images: bool


@dataclasses.dataclass(frozen=True)
class Reference:
    """What samples are compared with.

    Attributes:
        images: A data set, whose statistics are cached, or what `read_statistics` returned.
        split: The part of their source that they are. It is `all` if the source has only one.
        other_splits: The rest of that source by name, from which the floor may take images.
        count: Limits a data set to this many images.
        seed: Chooses those images.
    """

    images: Dataset | Statistics
    split: str = "all"
    other_splits: Mapping[str, Dataset] = dataclasses.field(default_factory=dict)
    count: int | None = None
    seed: int = 0

    @property
    def fingerprint(self) -> str:
        """Changes with the content of the images or statistics."""
        images = self.images
        return images.info.fingerprint if isinstance(images, Dataset) else images.fingerprint


def open_side(spec: str, split: str = "train", **options: Unpack[Reading]) -> Statistics | Dataset:
    """Opens saved statistics or features, or else images."""
    return read_statistics(spec) or open_dataset(spec, split=split, **options)


def open_reference(spec: str, split: str = "train", **options: Unpack[Reading]) -> Reference:
    images = open_side(spec, split, **options)
    if isinstance(images, Statistics):
        return Reference(images, images.split or "unrecorded")
    name = "val" if split == "train" else "train"
    others = optional_split(name, lambda: open_dataset(spec, split=name, **options))
    return Reference(images, "all" if others is None and split == "train" else split, others or {})


def optional_split(name: str, opened: Callable[[], Dataset]) -> dict[str, Dataset] | None:
    """Returns None if there is no such split. A fault in it does not stop the samples' score."""
    try:
        return {name: opened()}
    except UserError as error:
        if isinstance(error, MissingSplitError) or isinstance(error.__cause__, MissingSplitError):
            return None
        warn(f"The score of real images cannot use the {name} split. {error}")
        return {}


def real_statistics(
    dataset: Dataset, extractor: Extractor, count: int | None = None, seed: int = 0
) -> Statistics:
    """Returns the statistics of a data set, or of a seeded `count` of its images."""
    images, provenance = ImageStream.of(dataset, count, seed), extractor.provenance
    key = {
        "format_version": FORMAT_VERSION,
        "data": dataset.info.fingerprint,
        "shape": dataset.info.image_shape,
        "subset": [images.count, seed if images.count < len(dataset) else None],
        "weights": provenance.weights_sha256,
        "preprocessing": provenance.preprocessing,
    } | ({"scale": provenance.scale} if provenance.scale else {})

    def read(path: epath.Path) -> Statistics:
        found = read_statistics(path)
        if not found or found.features is None or found.pooled.count != images.count:
            raise ValueError("It lacks arrays, or is another entry.")
        # The same weights may have gone by another name when the entry was made.
        return dataclasses.replace(found, provenance=provenance, origin="the real images")

    return cache.cached(
        hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32],
        lambda: extract(images, extractor, "real images", keep=MOST_KEPT_FEATURES, parts=1),
        read,
        Statistics.save,
    )


def with_features(statistics: Statistics, extractor: Extractor | None) -> Statistics:
    """Adds the features of an ADM reference batch's images. Its moments are never recomputed."""
    if statistics.features is not None or statistics.images_file is None or extractor is None:
        return statistics
    of_images = real_statistics(open_dataset(statistics.images_file), extractor)
    return dataclasses.replace(statistics, features=of_images.features)
