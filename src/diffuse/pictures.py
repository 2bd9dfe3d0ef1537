"""Grids with titled columns, in which each channel of float data has a colour map and one scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from diffuse import pixels
from diffuse.errors import UserError

_STDS_SHOWN = 3
_CONSTANT_STD = 1e-6
_NARROWEST_TILE, _BAR_HEIGHT, _SPACE_BETWEEN_CARDS = 56, 6, 4


class Scale(NamedTuple):
    """The mean and the std of each channel of float data."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, images: np.ndarray) -> Self:
        values = images.reshape(-1, images.shape[-1]).astype(np.float64)
        std = values.std(axis=0)
        return cls(tuple(values.mean(axis=0).tolist()), tuple(np.where(std, std, 1).tolist()))

    @property
    def is_constant(self) -> np.ndarray:
        """Marks the channels that never varied."""
        return np.isclose(self.std, std_of_constant(np.array(self.mean)), rtol=1e-5, atol=0)

    def standardised(self, images: np.ndarray) -> np.ndarray:
        return (images - np.array(self.mean)) / np.array(self.std)

    def check_constants(self, values: np.ndarray, what: str, names: Sequence[str] = ()) -> None:
        """Refuses another value in a channel of which a model saw only one."""
        for channel in np.flatnonzero(self.is_constant).tolist():
            mean, given = self.mean[channel], values[..., channel]
            if len(others := given[np.abs(given - mean) > 10 * self.std[channel]]):
                which = repr(names[channel]) if names else f"{channel}, counted from 0,"
                raise UserError(
                    f"{what} {which} was constant in training, so the model knows nothing of "
                    f"{others[0]:.7g}. Give it as {mean:.7g}, or train on data in which it varies."
                )


def std_of_constant(mean: np.ndarray) -> np.ndarray:
    """Returns what stands in for a std of 0. Stored models hold it, and are recognised by it."""
    return _CONSTANT_STD * np.where(mean == 0, 1, np.abs(mean))


class Column(NamedTuple):
    """A uint8 RGB tile for each example, and for floats the values at the colour map's ends."""

    title: str
    tiles: np.ndarray
    ends: tuple[str, ...] = ()


class Cards(NamedTuple):
    """Each example's tiles side by side, as uint8 NHWC, and the heading that goes above them."""

    heading: np.ndarray
    images: np.ndarray

    def per_row(self, count: int) -> int:
        """Returns how many of `count` cards to put in a row, for a near square."""
        height, width = self.images.shape[1:3]
        return min(math.ceil(math.sqrt(count * height / width)), count)

    def headings(self, per_row: int) -> np.ndarray:
        """Returns the strip that goes above a grid."""
        return pixels.grid(np.stack([self.heading] * per_row), per_row)[:-1]

    def named(self, labels: np.ndarray, class_names: Sequence[str]) -> Self:
        return self._replace(images=pixels.with_class_names(self.images, labels, class_names))

    def grid(self, per_row: int | None = None) -> np.ndarray:
        per_row = min(per_row or self.per_row(len(self.images)), len(self.images))
        return np.concatenate([self.headings(per_row), pixels.grid(self.images, per_row)])


def columns(title: str, images: np.ndarray, scale: Scale | None = None) -> list[Column]:
    """Returns one column for NHWC bytes, or one for each channel of floats.

    Floats span 3 stds on each side of the mean. These are the images' own, unless given.
    """
    if images.dtype == np.uint8:
        return [Column(title, np.broadcast_to(pixels.displayable(images), (*images.shape[:3], 3)))]
    scale = scale or Scale.of(images)
    tiles = _coloured(scale.standardised(images) / (2 * _STDS_SHOWN) + 0.5)
    return [
        Column(f"{title} {n}" if len(scale.mean) > 1 else title, tiles[..., n, :], _ends(*moments))
        for n, moments in enumerate(zip(*scale, strict=True))
    ]


def by_channel(*groups: Sequence[Column]) -> list[Column]:
    """Puts the columns that show the same channel next to each other."""
    return [column for alike in zip(*groups, strict=True) for column in alike]


def cards(shown: Sequence[Column], narrowest: int = pixels.NAME_WIDTH) -> Cards:
    """Joins columns whose tiles have one size. Small tiles are enlarged to fit their titles."""
    letters = max(len(text) for column in shown for text in (column.title, *column.ends))
    room = max(_NARROWEST_TILE, letters * pixels.LETTER_WIDTH, narrowest / len(shown))
    zoom = math.ceil(room / shown[0].tiles.shape[2])
    tiles = [column.tiles.repeat(zoom, axis=1).repeat(zoom, axis=2) for column in shown]
    has_bars = any(column.ends for column in shown)
    headings = [_heading(column, tiles[0].shape[2], has_bars)[None] for column in shown]
    return Cards(_side_by_side(headings)[0], _side_by_side(tiles))


def _coloured(fractions: np.ndarray) -> np.ndarray:
    import matplotlib  # It is slow to load, and only floats need it.

    return matplotlib.colormaps["viridis"](fractions.clip(0, 1), bytes=True)[..., :3]


def _ends(mean: float, std: float) -> tuple[str, ...]:
    """Writes enough digits to tell the ends apart, however large the mean is."""
    digits = 3 + max(math.ceil(math.log10(abs(mean) / std or 1)), 0)
    ends = (mean + side * _STDS_SHOWN * std for side in (-1, 1))
    return tuple(f"{float(f'{end:.{digits}g}'):.{max(digits, 6)}g}" for end in ends)


def _heading(column: Column, width: int, has_bars: bool) -> np.ndarray:
    parts = [pixels.lettering([column.title], width)]
    if has_bars:
        low, high = column.ends or ("", "")
        bar = _coloured(np.linspace(0, 1, width)) if column.ends else pixels.BACKGROUND
        parts += [
            pixels.lettering([low], width, align=0),
            np.full((_BAR_HEIGHT, width, 3), bar, np.uint8),
            pixels.lettering([high], width, align=1),
        ]
    return np.concatenate([np.broadcast_to(part, (len(part), width, 3)) for part in parts])


def _side_by_side(tiles: Sequence[np.ndarray]) -> np.ndarray:
    gaps = [1] * (len(tiles) - 1) + [_SPACE_BETWEEN_CARDS * (len(tiles) > 1)]
    padded = [
        np.pad(tile, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=pixels.BACKGROUND)
        for tile, gap in zip(tiles, gaps, strict=True)
    ]
    return np.concatenate(padded, axis=2)
