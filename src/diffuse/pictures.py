"""Grids of examples, with titled columns, colour maps for floats, class names and captions."""

import functools
import importlib.resources
import math
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw, ImageFont

from diffuse import pixels
from diffuse.errors import UserError

MISSING = (208, 208, 208)
"""The colour of NaN. It is not in the colour map."""
_STDS_SHOWN = 3
_CONSTANT_STD = 1e-6
_NARROWEST_TILE, _WIDEST_HEAT_MAP, _BAR_HEIGHT, _SPACE_BETWEEN_CARDS = 56, 512, 6, 4
_NAME_WIDTH, _NAME_LINES = 12 * pixels.LETTER_WIDTH, 2
_CAPTION_WIDTH, _CAPTION_LINES, _CAPTION_LINE_HEIGHT = 120, 3, 13
_SLICE_SIDES, _FRAME_SIDES, _MOST_FRAMES = (96, 256), (48, 192), 8


class Scale(NamedTuple):
    """The mean and the std of each channel of float data."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, images: np.ndarray) -> Self:
        """Missing values are left out."""
        values = np.ma.masked_invalid(images.reshape(-1, images.shape[-1]).astype(np.float64))
        mean, std = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
        return cls(tuple(mean.tolist()), tuple(np.where(std, std, 1).tolist()))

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
    """A uint8 NHWC tile for each example, and for floats the values at the colour map's ends.

    `is_wide` tiles, such as curves, always get their title, and few of them share a row.
    """

    title: str
    tiles: np.ndarray
    ends: tuple[str, ...] = ()
    is_wide: bool = False


class Cards(NamedTuple):
    """Each example's tiles side by side, as uint8 NHWC, and any heading that goes above them."""

    heading: np.ndarray | None
    images: np.ndarray

    def per_row(self, count: int) -> int:
        """Returns how many of `count` cards to put in a row, for a near square."""
        aspect = 1 if self.heading is None else self.images.shape[1] / self.images.shape[2]
        return min(math.ceil(math.sqrt(count * aspect)), count)

    def named(self, labels: npt.ArrayLike, class_names: Sequence[str]) -> Self:
        return self._replace(images=with_class_names(self.images, labels, class_names))

    def captioned(self, captions: Sequence[str]) -> Self:
        return self._replace(images=with_captions(self.images, captions))

    def grid(self, per_row: int | None = None) -> np.ndarray:
        per_row = min(per_row or self.per_row(len(self.images)), len(self.images))
        body = pixels.grid(self.images, per_row)
        if self.heading is None:
            return body
        return np.concatenate([pixels.grid(np.stack([self.heading] * per_row), per_row)[:-1], body])


def columns(
    title: str, images: np.ndarray, scale: Scale | None = None, names: Sequence[str] = ()
) -> list[Column]:
    """Returns one column for NHWC bytes, or one for each channel of floats.

    Floats span 3 stds on each side of the mean. Without a scale, those of the images are used.
    """
    if images.dtype == np.uint8:
        return [Column(title, images)]
    scale = scale or Scale.of(images)
    tiles = _coloured(scale.standardised(images))
    if len(names) != len(scale.mean):
        names = [str(n) for n in range(len(scale.mean))] if len(scale.mean) > 1 else [""]
    titles = [f"{title} {_in_latin(name)}".strip() for name in names]
    return [
        Column(
            titles[n], tiles[..., n, :], ends(mean - _STDS_SHOWN * std, mean + _STDS_SHOWN * std)
        )
        for n, (mean, std) in enumerate(zip(*scale, strict=True))
    ]


def slices(volumes: np.ndarray, spacing: Sequence[float]) -> list[np.ndarray]:
    """Returns the middle slices across each axis in turn, as NHWC at one number of pixels a mm.

    Of the two axes in a slice, the first runs to the right and the second upwards.
    """
    lengths = np.multiply(volumes.shape[1:4], spacing)
    sides = lengths * np.clip(lengths.max() / min(spacing), *_SLICE_SIDES) / lengths.max()
    middles = (volumes.take(volumes.shape[axis] // 2, axis) for axis in (1, 2, 3))
    return [
        np.rot90(_resampled(middle, np.delete(sides, axis)), axes=(1, 2))
        for axis, middle in enumerate(middles)
    ]


def film_strip(clips: np.ndarray) -> list[np.ndarray]:
    """Returns up to 8 evenly spaced frames, from the first to the last, each as NHWC."""
    sides, count = np.array(clips.shape[2:4]), clips.shape[1]
    least, most = _FRAME_SIDES
    zoom = min(math.ceil(least / sides.max()), most / sides.max())
    steps = np.linspace(0, count - 1, min(count, _MOST_FRAMES)).round().astype(int)
    return [_resampled(clips[:, step], sides * zoom) for step in steps]


def of_views(
    title: str, views: Sequence[np.ndarray], scale: Scale | None, names: Sequence[str] = ()
) -> list[Column]:
    """As `columns`, where each example's tile holds several NHWC views of it in a row."""
    if scale is None and views[0].dtype != np.uint8:
        scale = Scale.of(np.concatenate([view.reshape(-1, view.shape[-1]) for view in views]))
    groups = zip(*(columns(title, view, scale, names) for view in views), strict=True)
    return [
        alike[0]._replace(tiles=_side_by_side([c.tiles for c in alike], 0), is_wide=True)
        for alike in groups
    ]


def heat_map(title: str, examples: np.ndarray, scale: Scale | None = None) -> Column:
    """Shows the standardised values of examples of any rank, with channels one below another.

    Past two axes it takes the middle slice. An example with no axis but channels is one row.
    """
    values = examples
    while values.ndim > 4:
        values = values[:, values.shape[1] // 2]
    values = np.moveaxis((scale or Scale.of(examples)).standardised(values), -1, 1)
    rows = values.reshape(len(values), -1, values.shape[-1])
    rows = rows[..., :: math.ceil(rows.shape[2] / _WIDEST_HEAT_MAP)]
    # A long series would be a line of one pixel.
    rows = rows.repeat(math.ceil(rows.shape[2] / (8 * rows.shape[1])), axis=1)
    return Column(title, _coloured(rows), (f"-{_STDS_SHOWN} std", f"+{_STDS_SHOWN} std"))


def by_channel(*groups: Sequence[Column]) -> list[Column]:
    """Puts the columns that show the same channel next to each other."""
    return [column for alike in zip(*groups, strict=True) for column in alike]


def cards(shown: Sequence[Column], *, for_captions: bool = False) -> Cards:
    """Joins columns below their titles. Small tiles are enlarged to fit the text."""
    letters = max(len(text) for column in shown for text in (column.title, *column.ends))
    narrowest = _CAPTION_WIDTH if for_captions else _NAME_WIDTH
    room = max(_NARROWEST_TILE, letters * pixels.LETTER_WIDTH, narrowest / len(shown))
    tiles = [_rgb(_enlarged(column.tiles, room)) for column in shown]
    has_bars = any(column.ends for column in shown)
    headings = [
        _heading(column, tile.shape[2], has_bars)[None]
        for column, tile in zip(shown, tiles, strict=True)
    ]
    return Cards(_side_by_side(headings)[0], _side_by_side(tiles))


def cards_of(shown: Sequence[Column], *, for_captions: bool = False) -> Cards:
    """As `cards`, but a lone column with no colour bar needs no title, and stays as it is."""
    if len(shown) == 1 and not (shown[0].ends or shown[0].is_wide):
        return Cards(None, shown[0].tiles)
    return cards(shown, for_captions=for_captions)


def with_class_names(
    images: np.ndarray, labels: npt.ArrayLike, class_names: Sequence[str]
) -> np.ndarray:
    """Writes its class below each uint8 NHWC image. Small ones are enlarged to make room.

    The label after the last class is the null class.
    """
    images = _enlarged(images, _NAME_WIDTH)
    width = images.shape[2]
    zoom = max(width // 128, 1)  # On large images, the letters are enlarged.
    letters = width // zoom // pixels.LETTER_WIDTH
    # The longest of all names sets the height, so that every batch gets the same.
    names = [*class_names, "(no class)"]
    wrapped = [_name_lines(label, name, letters) for label, name in enumerate(names)]
    height, strips = max(map(len, wrapped)), []
    for label in np.asarray(labels):
        lines = wrapped[label] + [""] * (height - len(wrapped[label]))
        strip = pixels.lettering(lines, math.ceil(width / zoom))
        strips.append(strip.repeat(zoom, axis=0).repeat(zoom, axis=1)[:, :width])
    return _above(images, strips)


def with_captions(images: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Writes its caption below each uint8 NHWC image. Small ones are enlarged to make room.

    The font has Latin, Greek and Cyrillic letters. It shows a box for one that it lacks.
    """
    images, strips = _enlarged(images, _CAPTION_WIDTH), []
    size = images.shape[2], _CAPTION_LINE_HEIGHT * _CAPTION_LINES + 4
    for caption in captions:
        strip = Image.new("L", size, pixels.BACKGROUND)
        for row, line in enumerate(_caption_lines(on_one_line(caption), strip.width - 4)):
            ImageDraw.Draw(strip).text((2, 1 + _CAPTION_LINE_HEIGHT * row), line, 255, font())
        strips.append(np.asarray(strip)[..., None])
    return _above(images, strips)


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def _enlarged(tiles: np.ndarray, width: float) -> np.ndarray:
    zoom = math.ceil(width / tiles.shape[2])
    return pixels.displayable(tiles).repeat(zoom, axis=1).repeat(zoom, axis=2)


def _resampled(images: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Takes the nearest value, so that classes and gaps stay what they are."""
    for axis, side in enumerate(np.maximum(size.round().astype(int), 1), 1):
        images = images.take((2 * np.arange(side) + 1) * images.shape[axis] // (2 * side), axis)
    return images


def _rgb(images: np.ndarray) -> np.ndarray:
    return np.broadcast_to(images, (*images.shape[:-1], 3))


def _above(images: np.ndarray, grey_strips: Sequence[np.ndarray]) -> np.ndarray:
    strips = np.stack(grey_strips).repeat(images.shape[-1], axis=-1)
    return np.concatenate([images, strips], axis=1)


def _coloured(standardised: np.ndarray) -> np.ndarray:
    return _viridis(standardised / (2 * _STDS_SHOWN) + 0.5)


def _viridis(fractions: np.ndarray) -> np.ndarray:
    import matplotlib  # It is slow to load, and only floats need it.

    colours = matplotlib.colormaps["viridis"](fractions.clip(0, 1), bytes=True)[..., :3]
    colours[np.isnan(fractions)] = MISSING
    return colours


def ends(low: float, high: float) -> tuple[str, ...]:
    """Writes enough digits to tell the ends of a scale apart, however far from 0 they lie."""
    digits = 3 + max(math.ceil(math.log10(_STDS_SHOWN * abs(low + high) / (high - low) or 1)), 0)
    return tuple(f"{float(f'{end:.{digits}g}'):.{max(digits, 6)}g}" for end in (low, high))


def _heading(column: Column, width: int, has_bars: bool) -> np.ndarray:
    parts = [pixels.lettering([column.title], width)]
    if has_bars:
        low, high = column.ends or ("", "")
        bar = _viridis(np.linspace(0, 1, width)) if column.ends else pixels.BACKGROUND
        parts += [
            pixels.lettering([low], width, align=0),
            np.full((_BAR_HEIGHT, width, 3), bar, np.uint8),
            pixels.lettering([high], width, align=1),
        ]
    return np.concatenate([_rgb(part) for part in parts])


def _side_by_side(tiles: Sequence[np.ndarray], last_gap: int = _SPACE_BETWEEN_CARDS) -> np.ndarray:
    height = max(tile.shape[1] for tile in tiles)
    gaps = [1] * (len(tiles) - 1) + [last_gap * (len(tiles) > 1)]
    padded = []
    for tile, gap in zip(tiles, gaps, strict=True):
        margins = (0, 0), (0, height - tile.shape[1]), (0, gap), (0, 0)
        padded.append(np.pad(tile, margins, constant_values=pixels.BACKGROUND))
    return np.concatenate(padded, axis=2)


def _in_latin(name: str) -> str:
    """Drops accents that the font lacks, and writes `?` for its other missing letters."""
    text = ""
    for letter in " ".join(unicodedata.normalize("NFC", name).split()):
        plain = letter if letter <= "\xff" else unicodedata.normalize("NFKD", letter)[0]
        text += plain if plain <= "\xff" and plain.isprintable() else "?"
    return text


def _name_lines(label: int, name: str, letters: int) -> list[str]:
    """A name that the font cannot spell gets its number."""
    text = _in_latin(name)
    if not text.strip() or text.count("?") > name.count("?"):
        text = f"#{label} {text}"
    lines = textwrap.wrap(text, letters)
    if len(lines) > _NAME_LINES:  # Long names may differ only in the part that is cut.
        text = f"#{label} {text.removeprefix(f'#{label} ')}"
        lines = [text[:letters], text[letters : 2 * letters - 2] + ".."]
    return lines


def _caption_lines(rest: str, width: int) -> list[str]:
    lines: list[str] = []
    while rest and len(lines) < _CAPTION_LINES:
        end = min(len(rest), width // 3)
        while end > 1 and font().getlength(rest[:end]) > width:
            end -= 1
        if end < len(rest) and " " in rest[1 : end + 1]:
            end = rest.rindex(" ", 1, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-1] + "…"] if rest else lines


@functools.cache
def font() -> ImageFont.FreeTypeFont:
    path = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), 10)
