"""Generated volumes: a head-like ellipsoid with a bright shell and two lesions, and their masks."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from diffuse.data.dataset import Dataset, Examples, Reader, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options, random_state

BACKGROUND, TISSUE, SHELL, LESION = range(4)
"""The values of a mask."""
# Raise this with any change to the volumes, so that runs refuse to resume on others.
_VERSION = 1
_SIDES, _HELD_OUT_COUNT = (24, 24, 24), 500


@dataclasses.dataclass(frozen=True)
class _Options:
    count: int = 10_000
    seed: int = 0


def phantom(sides: Sequence[int], random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Returns intensities from 0 to 1, with edges about a voxel wide, and the mask."""
    axes = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in sides), indexing="ij", sparse=True
    )
    head = random.uniform(0.7, 0.95, 3)
    parts = [
        (SHELL, np.zeros(3), head, 1.0),
        (TISSUE, np.zeros(3), head - 0.16, random.uniform(0.3, 0.5)),
        *(
            (LESION, random.uniform(-0.3, 0.3, 3) * head, random.uniform(0.15, 0.3, 3), level)
            for level in (0.05, 0.8)
        ),
    ]
    values, mask = np.zeros(sides, np.float32), np.full(sides, BACKGROUND, np.uint16)
    for part, centre, radii, level in parts:
        terms = zip(axes, centre.tolist(), radii.tolist(), strict=True)
        distance = np.sqrt(sum(((x - middle) / radius) ** 2 for x, middle, radius in terms))
        inside = np.clip(0.5 + (1 - distance) * float(radii.mean()) * min(sides) / 2, 0, 1)
        values += inside * (level - values)
        mask[inside > 0.5] = part
    return values[..., None], mask


def open_phantoms(query: Query) -> Dataset:
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, "volumes")
    sides = tuple(query.image_size or _SIDES)

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        images = np.empty((len(rows), *sides, 1), np.float32)
        masks = np.empty((len(rows), *sides), np.uint16)
        for index, row in enumerate(rows.tolist() if {"image", "mask"} & set(fields) else ()):
            images[index], masks[index] = phantom(sides, random_state(options.seed, split, row))
        batch = {"image": images, "mask": masks, "label": np.zeros(len(rows), np.int32)}
        return {field: batch[field] for field in fields}

    fields = ["image", "label", *["mask"] * query.wants_masks]
    reader, query.report.values = Reader(options.count, fields, read), "as float32"
    fingerprint = digest("phantoms", _VERSION, dataclasses.asdict(options), split, sides, fields)
    return Dataset(reader, query.info(reader, fingerprint))
