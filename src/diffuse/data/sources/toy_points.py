"""The two sets of points in the plane that papers start with."""

import dataclasses

import numpy as np

from diffuse.data.dataset import Dataset, Reader, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options, random_state

# Raise this with any change to the points, so that runs refuse to resume on others.
_VERSION = 1
_HELD_OUT_COUNT = 10_000


@dataclasses.dataclass(frozen=True)
class _Options:
    """With `labels`, each moon or Gaussian is a class."""

    count: int = 100_000
    seed: int = 0
    labels: bool = False


def two_moons(count: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Two half circles of radius 1 that interlock, with noise of std 0.05."""
    moon, angle = random.randint(2, size=count), random.uniform(0, np.pi, count)
    arc = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    points = np.where(moon[:, None], [1, 0.5] - arc, arc)
    return points + random.normal(0, 0.05, (count, 2)), moon


def eight_gaussians(count: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Gaussians of std 0.1, evenly spaced on a circle of radius 2."""
    mode = random.randint(8, size=count)
    centres = 2 * np.stack([np.cos(mode * np.pi / 4), np.sin(mode * np.pi / 4)], axis=1)
    return centres + random.normal(0, 0.1, (count, 2)), mode


_SETS = {"two_moons": (two_moons, 2), "eight_gaussians": (eight_gaussians, 8)}


def open_toy_points(query: Query) -> Dataset:
    name = query.name.partition(":")[0]
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, "points", count=10**7)
    generate, classes = _SETS[name]
    points, labels = generate(options.count, random_state(options.seed, split))
    labels = (labels * options.labels).astype(np.int32)
    columns = {"image": points.astype(np.float32).__getitem__, "label": labels.__getitem__}
    reader, query.report.values = Reader.of(options.count, columns), "as float32"
    fingerprint = digest(name, _VERSION, dataclasses.asdict(options), split)
    names = [str(label) for label in range(classes * options.labels)]
    return Dataset(reader, query.info(reader, fingerprint, names))
