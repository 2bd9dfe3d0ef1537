"""Plots with axes, as arrays of pixels. Matplotlib is slow to load, so it loads at the first."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    return " ".join(name.split()).replace("$", r"\$")
