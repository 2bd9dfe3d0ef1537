"""Scatter plots and curves, as arrays of pixels. Matplotlib is slow to load, so it loads late."""

import importlib.resources
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from diffuse import pictures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PAIRS, _MOST_CLASSES, _LONGEST_NAME = 6, 20, 32
_PAGE_COLUMNS, _PAGE_LINES = 100, 200
MOST_CURVES = 8
_CURVE_WIDTH, _LANE_HEIGHT, _LANE_MARGIN, _OVERSAMPLING = 384, 64, 54, 3
_CURVE_COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3")


def figure(width: float, height: float, **options: Any) -> "Figure":
    """Returns a figure of so many hundreds of pixels, which pyplot knows nothing of."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, **options)


def rendered(figure: "Figure") -> np.ndarray:
    """Returns uint8 RGB."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def as_text(name: str) -> str:
    """Keeps Matplotlib from reading a user's name as a formula."""
    name = pictures.on_one_line(name)
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    return name.replace("$", r"\$")


def scatter(
    sets: Mapping[str, tuple[np.ndarray, np.ndarray]],
    names: Sequence[str] = (),
    class_names: Sequence[str] = (),
) -> np.ndarray:
    """Plots titled sets of points, each with its labels, on the same axes.

    Each of up to six pairs of columns gets a panel, and a lone column a histogram. A point that
    lacks one of a panel's two values is a tick on the other's axis.
    """
    from matplotlib import colormaps

    width = next(iter(sets.values()))[0].shape[1]
    names = [as_text(name) for name in names] or [f"x{n}" for n in range(width)]
    pairs = list(itertools.combinations(range(width), 2)) or [(0, 0)]
    if len(pairs) > _MOST_PAIRS:
        pairs = [(n, (n + 1) % width) for n in range(0, width, 2)][:_MOST_PAIRS]
    down, across = (1, len(sets)) if len(pairs) == 1 else (len(sets), len(pairs))
    classes = np.unique(np.concatenate([labels for _, labels in sets.values()]))
    has_legend = bool(class_names) and len(classes) <= _MOST_CLASSES
    per_row = 2 * across
    # A layout engine would take longer than the drawing.
    side, foot = (
        4.0 if len(pairs) == 1 else 2.8,
        0.25 * math.ceil(len(classes) / per_row) * has_legend,
    )
    total = side * across, side * down + foot
    drawing, palette = figure(*total), colormaps["tab10" if len(classes) <= 10 else "tab20"]
    for column, pair in enumerate(pairs):
        first = None
        for row, (title, (points, labels)) in enumerate(sets.items()):
            left, top = (row, 0) if len(pairs) == 1 else (column, row)
            box = side * left + 0.75, total[1] - side * (top + 1) + 0.5, side - 0.9, side - 0.85
            axes = drawing.add_axes(tuple(np.divide(box, total * 2)), sharex=first, sharey=first)
            first, shown = first or axes, points[:, pair]
            colours = palette(np.searchsorted(classes, labels) % palette.N)
            if width == 1:
                whole = np.concatenate([each for each, _ in sets.values()])
                _histogram(axes, shown[:, 0], colours, whole[~np.isnan(whole)])
            else:
                _points(axes, shown, colours)
            lacking = np.isnan(shown).any(axis=1).sum()
            axes.set_title(title + f" ({lacking:,} missing)" * bool(lacking), fontsize=10, y=1)
            axes.set(xlabel=names[pair[0]], ylabel=names[pair[1]] if width > 1 else "density")
            axes.locator_params(nbins=4)
            axes.tick_params(labelsize=8)
    if has_legend:
        marks = [axes.plot([], [], "o", color=palette(n))[0] for n in range(len(classes))]
        legend = [as_text(class_names[label]) for label in classes]
        drawing.legend(
            marks,
            legend,
            loc="lower center",
            ncols=per_row,
            frameon=False,
            fontsize=9,
            borderaxespad=0,
        )
    return rendered(drawing)


def _points(axes: "Axes", points: np.ndarray, colours: np.ndarray) -> None:
    size = np.clip(6000 / len(points), 1, 12)
    axes.scatter(points[:, 0], points[:, 1], s=size, c=colours, linewidths=0, alpha=0.8)
    missing, edges = np.isnan(points), (axes.get_xaxis_transform(), axes.get_yaxis_transform())
    for axis, (marker, edge) in enumerate(zip("|_", edges, strict=True)):
        if len(lone := points[missing[:, 1 - axis] & ~missing[:, axis]]):
            axes.plot(*np.nan_to_num(lone, nan=0.02).T, marker, color="grey", transform=edge)


def _histogram(axes: "Axes", values: np.ndarray, colours: np.ndarray, whole: np.ndarray) -> None:
    edges = np.histogram_bin_edges(whole.astype(np.float64), 40)
    for colour in np.unique(colours, axis=0):
        counts, _ = np.histogram(values[(colours == colour).all(axis=1)], edges)
        axes.stairs(counts / len(values) / np.diff(edges), edges, color=colour, linewidth=1.5)


def curves(series: np.ndarray, scale: pictures.Scale, names: Sequence[str] = ()) -> np.ndarray:
    """Draws one (T, C) example as uint8 RGB, with a lane for each channel and its gaps shaded.

    A lane spans 3 stds on each side of the mean, or more where the curve does. Pillow draws it,
    since a grid of Matplotlib's axes takes seconds.
    """
    lanes = []
    for channel, (values, mean, std) in enumerate(zip(series.T.astype(float), *scale, strict=True)):
        low, high = (
            end(np.r_[values, mean - 3 * std, mean + 3 * std]) for end in (np.nanmin, np.nanmax)
        )
        lane = Image.new("RGB", (_CURVE_WIDTH, _LANE_HEIGHT), "white")
        colour = _CURVE_COLOURS[channel % len(_CURVE_COLOURS)]
        lane.paste(_curve((high - values) / (high - low), colour), (_LANE_MARGIN, 0))
        draw, font = ImageDraw.Draw(lane), pictures.font()
        bottom, top = pictures.ends(low, high)
        name = pictures.on_one_line(names[channel]) if names else f"x{channel}"
        draw.text((_LANE_MARGIN - 3, 2), top, "grey", font, "ra")
        draw.text((_LANE_MARGIN - 3, _LANE_HEIGHT - 2), bottom, "grey", font, "rd")
        draw.text((2, _LANE_HEIGHT // 2), name[:_LONGEST_NAME], colour, font, "lm")
        draw.line([(0, _LANE_HEIGHT - 1), (_CURVE_WIDTH, _LANE_HEIGHT - 1)], "gainsboro")
        lanes.append(np.asarray(lane))
    return np.concatenate(lanes)


def bands(colours: np.ndarray) -> np.ndarray:
    """Draws (N, T, C) bytes as tiles whose steps lie below those of `curves`."""
    width = _CURVE_WIDTH - _LANE_MARGIN
    steps = colours[:, np.arange(width) * colours.shape[1] // width]
    padded = np.pad(steps, ((0, 0), (_LANE_MARGIN, 0), (0, 0)), constant_values=255)
    return padded[:, None].repeat(_LANE_HEIGHT, axis=1)


def _curve(depths: np.ndarray, colour: str) -> Image.Image:
    """`depths` run from 0, at the top, to 1."""
    width, height = (_OVERSAMPLING * side for side in (_CURVE_WIDTH - _LANE_MARGIN, _LANE_HEIGHT))
    image, pitch = Image.new("RGB", (width, height), "white"), width / len(depths)
    places = np.c_[(np.arange(len(depths)) + 0.5) * pitch, (0.04 + 0.92 * depths) * height]
    draw = ImageDraw.Draw(image)
    for run in np.split(places, np.flatnonzero(np.diff(np.isnan(depths))) + 1):
        (left, level), right = run[0], run[-1, 0]
        if np.isnan(level):
            draw.rectangle((left - pitch / 2, 0, right + pitch / 2, height), pictures.MISSING)
        elif len(run) == 1:
            draw.circle((left, level), _OVERSAMPLING, colour)
        else:
            draw.line(run.ravel().tolist(), colour, _OVERSAMPLING + 1)
    return image.reduce(_OVERSAMPLING)


def page(text: str) -> np.ndarray:
    """Returns the start of a text as uint8 RGB, in a font of even width. Long lines wrap."""
    path = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSansMono.ttf"
    font, (width, height) = ImageFont.truetype(str(path), 13), (8, 17)
    lines = [
        line[start : start + _PAGE_COLUMNS]
        for line in text.expandtabs(4).splitlines()
        for start in range(0, len(line) or 1, _PAGE_COLUMNS)
    ][:_PAGE_LINES]
    size = width * (max(map(len, lines)) + 2), height * (len(lines) + 1)
    draw = ImageDraw.Draw(image := Image.new("RGB", size, "white"))
    for row, line in enumerate(lines):
        draw.text((width, height * row + height // 2), line, "black", font)
    return np.asarray(image)
