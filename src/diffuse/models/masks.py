"""Which pixels a mask marks for redrawing. diffuse and its PyTorch pipeline share this code."""

import numpy as np
from PIL import Image

# Byte values below the first look black, and those above the second look white.
NEAR_BLACK, NEAR_WHITE = 32, 223


def marked_pixels(mask: Image.Image | np.ndarray, redraw: str | None = None) -> np.ndarray:
    """Returns HW booleans for a picture, or for an HW or HWC array.

    Args:
        redraw: `white`, `black`, `transparent` or `opaque`. By default the mask must make that
            clear, or a `ValueError` says why it does not.
    """
    is_picture = isinstance(mask, Image.Image)
    if isinstance(mask, Image.Image) and not mask.mode.startswith(("I", "F")):
        mask = mask.convert("RGBA")  # A palette's indices say nothing of how it looks.
    colours = np.atleast_3d(np.asarray(mask))
    alpha = np.ones(colours.shape[:2])
    if colours.dtype == np.uint8 and colours.shape[-1] in (2, 4):
        colours, alpha = colours[..., :-1], colours[..., -1]
    opaque = alpha > alpha.max() / 2
    if redraw is None and not opaque.all():
        redraw = marked_layer(colours[opaque & (alpha == alpha.max())])
    if redraw in ("opaque", "transparent"):
        return opaque if redraw == "opaque" else ~opaque

    level = colours.max(axis=-1) * opaque
    holds_ids = level.max() < NEAR_BLACK and not (level % 1).any()  # Such as 0 and 1.
    white = level > (0 if holds_ids else level.max() / 2)
    if redraw is None and is_picture:
        if holds_ids and white.all():
            raise ValueError("it looks black, and is nowhere zero")
        if white.all() and np.ptp(colours, axis=(0, 1)).max() > NEAR_BLACK:
            raise ValueError("it has no black part")
        if midtone_fraction(colours.reshape(level.size, -1)) > 0.6:
            raise ValueError("it is not black and white")
    return opaque & ~white if redraw == "black" else white


def marked_layer(paint: np.ndarray) -> str:
    """Tells bright strokes on a clear layer from a photo with a hole, by the opaque colours."""
    if paint.size and paint.max() > NEAR_WHITE and np.ptp(paint, axis=0).max() <= 8:
        return "opaque"
    if paint.size and midtone_fraction(paint) > 0.2:
        return "transparent"
    raise ValueError("it has transparency, which could be the part to redraw or the part to keep")


def midtone_fraction(colours: np.ndarray) -> float:
    """It is high in a photo. A few flat colours count as none."""
    midtones = colours[((colours > NEAR_BLACK) & (colours < NEAR_WHITE)).any(axis=-1)]
    some = midtones[:: len(midtones) // 4096 + 1]
    return len(midtones) / len(colours) if len(np.unique(some, axis=0)) > 8 else 0.0
