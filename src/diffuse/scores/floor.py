"""Chooses real images to stand in for the samples. What they score is about a perfect model's.

They are never among the images that they are compared with, which would flatter them.
"""

from typing import NamedTuple

import numpy as np

from diffuse.data import Dataset
from diffuse.pretrained.extractors import Extractor
from diffuse.scores.extraction import choose
from diffuse.scores.reference import Reference, real_statistics
from diffuse.scores.statistics import Statistics


class Floor(NamedTuple):
    """The reference and the stand-ins, if there can be any, and words for what they are."""

    sides: tuple[Statistics, Statistics] | None
    note: str


def find(
    reference: Reference, used: Statistics, extractor: Extractor | None, count: int, fewest: int
) -> Floor:
    """Returns `count` other real images and the same reference, or the nearest that can be had.

    Args:
        used: The statistics that the samples were compared with.
        fewest: The least number of images on a side that the metrics can work with.
    """
    spare = _spare_images(reference)
    name = max(spare, key=lambda name: min(len(spare[name]), count), default="")
    others = min(len(spare[name]), count) if spare else 0
    rows = 0 if used.features is None else len(used.features)
    taken = min(count, rows // 2)

    # The Fréchet distance's bias grows as 1/n + 1/m, so the lesser is nearer.
    by_others = 1 / others + 1 / (used.pooled.count or rows) if others >= fewest else np.inf
    by_parting = 1 / taken + 1 / (rows - taken) if taken >= fewest else np.inf
    if by_others == by_parting == np.inf:
        cause = "there are too few real images" if rows else "the reference holds only moments"
        return Floor(None, f"none, since {cause}")
    if by_others <= by_parting:
        assert extractor is not None
        sides = used, real_statistics(spare[name], extractor, others, reference.seed)
        note = f"{others} {name} images against the same reference"
        return Floor(sides, note if others == count else f"only {note}, which inflates FD")
    assert used.features is not None
    chosen = choose(rows, taken, reference.seed)
    parts = np.delete(used.features, chosen, axis=0), used.features[chosen]
    rest, stand_ins = map(Statistics.of_features, parts)
    note = f"{taken} of the reference's images against {rows - taken} others of them"
    return Floor((rest, stand_ins), f"{note}, for want of unused ones, which inflates FD")


def _spare_images(reference: Reference) -> dict[str, Dataset]:
    """Returns the real images that the reference leaves out, by name, with the most alike first."""
    images = reference.images
    if not isinstance(images, Dataset):
        return {}
    unused = np.delete(np.arange(len(images)), choose(len(images), reference.count, reference.seed))
    others = {
        name: other
        for name, other in reference.other_splits.items()
        if "image" in other.info.fields and other.info.fingerprint != images.info.fingerprint
    }
    return {"unused": images.subset(unused)} | others
