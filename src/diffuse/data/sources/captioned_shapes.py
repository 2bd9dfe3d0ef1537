"""Generated images of a coloured shape, with captions that name its colour, shape and place."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from diffuse.data.dataset import Captions, Dataset, Reader, column, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options
from diffuse.errors import UserError

NAME = "captioned_shapes"
COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 190, 70),
    "blue": (50, 100, 245),
    "yellow": (245, 225, 50),
    "purple": (165, 60, 215),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle", "cross")
PLACES = {
    "top left": (0.27, 0.27),
    "top right": (0.27, 0.73),
    "centre": (0.5, 0.5),
    "bottom left": (0.73, 0.27),
    "bottom right": (0.73, 0.73),
}
"""The row and the column of each, as fractions of the side."""
RADII = (0.17, 0.22)
_SYNONYMS = {"top": "upper", "bottom": "lower", "centre": "middle"}
_WORDINGS = (
    "a {colour} {shape} in the {place}",
    "{colour} {shape}, {place}",
    "In the {place} there is a {colour} {shape}.",
    "a {shape} in the {place}, painted {colour}",
    "The {place} of the picture shows a {shape} that is {colour}.",
)
# Raise this with any change to the images, so that runs refuse to resume on others.
_VERSION = 1
_SIDE, _HELD_OUT_COUNT, _JITTER = 32, 960, 0.04


class Combination(NamedTuple):
    colour: str
    shape: str
    place: str

    @property
    def is_held_out(self) -> bool:
        """Each colour is never trained on with one of the shapes, nor in one of the places."""
        number = list(COLOURS).index(self.colour)
        unseen = SHAPES[number % len(SHAPES)], list(PLACES)[(number + 2) % len(PLACES)]
        return self.shape in unseen or self.place in unseen

    @property
    def captions(self) -> tuple[str, ...]:
        reworded = " ".join(_SYNONYMS.get(word, word) for word in self.place.split())
        return tuple(
            wording.format(colour=self.colour, shape=self.shape, place=place)
            for place in (self.place, reworded)
            for wording in _WORDINGS
        )


def combinations(*, held_out: bool) -> list[Combination]:
    every = itertools.starmap(Combination, itertools.product(COLOURS, SHAPES, PLACES))
    return [combination for combination in every if combination.is_held_out == held_out]


def coverage(shape: str, centre: np.ndarray, radius: float, side: int) -> np.ndarray:
    """Returns the fraction of each pixel that a shape covers. Lengths are fractions of the side."""
    points = (np.arange(side) + 0.5) / side
    y, x = (points[:, None] - centre[0]) / radius, np.abs(points - centre[1]) / radius
    height = np.abs(y)
    outside = {
        "circle": np.hypot(y, x) - 1,
        "square": np.maximum(height, x) - 0.9,
        "triangle": np.maximum(y - 0.9, (x - 0.58 * (y + 1)) / np.hypot(1, 0.58)),
        "cross": np.maximum(np.maximum(height, x) - 1, np.minimum(height, x) - 0.33),
    }[shape]
    return np.clip(0.5 - outside * radius * side, 0, 1)


@dataclasses.dataclass(frozen=True)
class _Options:
    """What may follow `captioned_shapes:`."""

    count: int = 7_200
    seed: int = 0


def open_captioned_shapes(query: Query) -> Dataset:
    """The `val` split holds only the combinations that `train` never does."""
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT)
    shape = query.shape((_SIDE, _SIDE, 3))
    if shape[0] != shape[1] or shape[2] != 3:
        raise UserError(
            f"{query.name} is square and in colour. Give one image size, and no channels."
        )
    cycle = combinations(held_out=split != "train")

    def combination_at(index: int) -> Combination:
        # The shift at each round keeps evenly spaced examples from being all alike.
        return cycle[(index + index // len(cycle) * 7) % len(cycle)]

    def render(index: int) -> np.ndarray:
        wanted = combination_at(index)
        # NumPy promises the same samples in every release only from `RandomState`.
        rng = np.random.RandomState(np.random.PCG64([options.seed, wanted.is_held_out, index]))
        centre = np.array(PLACES[wanted.place]) + rng.uniform(-_JITTER, _JITTER, 2)
        covered = coverage(wanted.shape, centre, rng.uniform(*RADII), shape[0])[..., None]
        colour = np.array(COLOURS[wanted.colour]) * rng.uniform(0.88, 1)
        return np.rint(covered * colour + (1 - covered) * rng.uniform(10, 60))

    images = column(render, shape, np.uint8)
    reader = Reader.of(options.count, {"image": images, "label": lambda r: np.zeros(len(r), "i4")})
    info = query.info(reader, digest(NAME, _VERSION, dataclasses.asdict(options), split, shape))
    counts = np.broadcast_to(len(cycle[0].captions), options.count)
    texts = Captions(lambda rows: [combination_at(n).captions for n in rows.tolist()], counts, NAME)
    return Dataset(reader, info, texts if "text" in query.extra_fields else None)
