"""Generated scenes of coloured tetrominoes on black, each with the mask of its objects."""

import dataclasses
import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffuse.data.dataset import Dataset, Examples, Reader, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options
from diffuse.errors import UserError

NAME = "scenes"
# Raise this with any change to the scenes, so that runs refuse to resume on others.
_VERSION = 1
_SIDE, _TEST_COUNT, _ATTEMPTS = 35, 10_000, 50
_SHAPES = {"I": "####", "L": "###/#..", "O": "##/##", "S": ".##/##.", "T": "###/.#."}
_COLOURS = 255 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])

Cells = tuple[tuple[bool, ...], ...]


@dataclasses.dataclass(frozen=True)
class _Options:
    """What may follow `scenes:`. docs/data.md explains each."""

    count: int = 60_000
    objects: int = 3
    colours: int = len(_COLOURS)
    block: int = 0
    seed: int = 0
    resize: bool = False
    rotate: bool = False
    one_shape: bool = False


def open_scenes(query: Query) -> Dataset:
    options, split = parse_options(query, _Options(), "test", _TEST_COUNT, colours=len(_COLOURS))
    shape = query.shape((_SIDE, _SIDE, 3))
    if shape[2] != 3:
        raise UserError(f"Scenes have 3 channels, not {shape[2]}. Leave the channels unset.")
    options = dataclasses.replace(options, block=options.block or max(min(shape[:2]) // 7, 1))
    # Past a third of the area, pieces dropped at random too often leave no room for the last.
    is_crowded = 3 * options.objects * 4 * options.block**2 > shape[0] * shape[1]
    if is_crowded or 4 * options.block > min(shape[:2]):
        raise UserError(
            f"{options.objects} objects with blocks of {options.block} pixels do not fit in "
            f"{shape[0]}x{shape[1]}. Use a larger image size, fewer objects or smaller blocks."
        )
    fields = ["image", "label", "mask"]
    fingerprint = digest(NAME, _VERSION, dataclasses.asdict(options), split, shape)
    if "source" in query.extra_fields:
        fields, fingerprint = [*fields, "source"], digest(fingerprint, "source", "outlines")
    reader = Reader(options.count, fields, _Scenes(options, split, shape[:2]).read)
    return Dataset(reader, query.info(reader, fingerprint, list(_SHAPES) * options.one_shape))


@dataclasses.dataclass(frozen=True)
class _Scenes:
    """Renders each scene on demand, from its seed, its split and its index."""

    options: _Options
    split: str
    size: tuple[int, ...]

    def read(self, indices: np.ndarray, fields: Sequence[str]) -> Examples:
        labels = _shape_of(indices) if self.options.one_shape else np.zeros_like(indices)
        batch = {"label": labels.astype(np.int32)}
        if set(fields) != {"label"}:
            images = np.zeros((len(indices), *self.size, 3), np.uint8)
            masks = np.zeros((len(indices), *self.size), np.uint16)
            for image, mask, index in zip(images, masks, indices.tolist(), strict=True):
                self._render(index, image, mask)
            batch |= {"image": images, "mask": masks}
        if "source" in fields:
            batch["source"] = _outlines(batch["mask"])
        return {field: batch[field] for field in fields}

    def _render(self, index: int, image: np.ndarray, mask: np.ndarray) -> None:
        # Python promises the same `random()` for a seed in every release, but not `choice()`.
        rng = random.Random(f"{self.options.seed}/{self.split}/{index}")
        shapes = [_shape_of(index)] if self.options.one_shape else range(len(_SHAPES))
        pieces = [cells for shape in shapes for cells in _orientations(shape)]
        for _ in range(_ATTEMPTS):
            numbers = range(1, self.options.objects + 1)
            if all(self._place(number, pieces, rng, image, mask) for number in numbers):
                return
            image[:], mask[:] = 0, 0
        raise UserError(
            f"The objects of scene {index} do not fit. Use a larger image size, fewer objects "
            "or smaller blocks."
        )

    def _place(
        self,
        number: int,
        pieces: list[Cells],
        rng: random.Random,
        image: np.ndarray,
        mask: np.ndarray,
    ) -> bool:
        """Drops one piece where it covers no other. It may touch them, and share their colour."""

        def below(count: int) -> int:
            return int(count * rng.random())

        options = self.options
        cells, colour = pieces[below(len(pieces))], _COLOURS[below(options.colours)]
        block = options.block * (0.6 + 0.4 * rng.random() if options.resize else 1)
        shade = _shade(cells, block, math.pi / 2 * rng.random() if options.rotate else 0)
        (height, width), covered = shade.shape, shade > 0
        if height > self.size[0] or width > self.size[1]:
            return False
        for _ in range(_ATTEMPTS):
            top, left = below(self.size[0] - height + 1), below(self.size[1] - width + 1)
            window = slice(top, top + height), slice(left, left + width)
            if not mask[window][covered].any():
                mask[window][covered] = number
                image[window][covered] = np.rint(shade[covered, None] * colour)
                return True
        return False


def _outlines(masks: np.ndarray) -> np.ndarray:
    """Returns one-channel images, white at each object's outermost pixels."""
    around = np.pad(masks, ((0, 0), (1, 1), (1, 1)))
    sides = around[:, :-2, 1:-1], around[:, 2:, 1:-1], around[:, 1:-1, :-2], around[:, 1:-1, 2:]
    is_edge = (masks > 0) & (np.stack(sides) != masks).any(axis=0)
    return is_edge[..., None] * np.uint8(255)


def _shape_of(index: Any) -> Any:
    """Steps by the golden ratio, since classes in turn would bias an evenly spaced subset."""
    return index * 2654435769 % 2**32 * len(_SHAPES) // 2**32


@functools.cache
def _orientations(shape: int) -> list[Cells]:
    """Returns a shape's distinct rotations and mirror images. The five shapes have 19 in all."""
    rows = list(_SHAPES.values())[shape].split("/")
    cells = np.array([[mark == "#" for mark in row] for row in rows])
    turned = (np.rot90(side, turns) for side in (cells, cells[::-1]) for turns in range(4))
    return sorted({tuple(map(tuple, piece.tolist())) for piece in turned})


@functools.lru_cache(maxsize=64)
def _shade(cells: Cells, block: float, angle: float) -> np.ndarray:
    """Returns a piece's brightness, 0 outside it. Each block darkens towards one corner."""
    rows, columns = len(cells), len(cells[0])
    cos, sin = math.cos(angle), math.sin(angle)
    height = math.ceil(block * (rows * cos + columns * sin))
    width = math.ceil(block * (rows * sin + columns * cos))
    y = (np.arange(height)[:, None] + (1 - height) / 2) / block
    x = (np.arange(width) + (1 - width) / 2) / block
    row, down = np.divmod(cos * y - sin * x + rows / 2, 1)
    column, across = np.divmod(sin * y + cos * x + columns / 2, 1)
    bordered = np.zeros((rows + 2, columns + 2))
    bordered[1:-1, 1:-1] = cells
    places = (row + 1).clip(0, rows + 1).astype(int), (column + 1).clip(0, columns + 1).astype(int)
    return bordered[places] * (1 - 0.2 * (down + across))
