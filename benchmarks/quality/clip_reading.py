"""A rule that reads clips of `bouncing_shapes` from their pixels."""

import numpy as np
from scipy import ndimage

from diffuse.data.sources.bouncing_shapes import SIZE, SPEEDS

_AREAS = 0.6, 1.25  # Over a circle's. A diamond has 0.77, and a square 1.03.
_COLOUR_LEVELS, _PATH_PIXELS, _SPEED_SLACK = 24, 1.0, 0.2


def read(clip: np.ndarray) -> dict[str, bool]:
    """Says whether every frame has one shape, and whether its colour and speed are constant."""
    sides, brightness = np.array(clip.shape[1:3]), clip.max(axis=-1) / 255
    radius, masks = SIZE * sides.min(), brightness > 0.5
    areas = masks.sum(axis=(1, 2)) / (np.pi * radius**2)
    is_one = all(ndimage.label(frame > 0.3)[1] == 1 for frame in brightness)
    if not (is_one and _AREAS[0] <= areas.min() and areas.max() <= _AREAS[1]):
        return dict.fromkeys(("one shape", "colour", "speed", "all"), False)

    colours = np.array(
        [np.median(frame[at], axis=0) for frame, at in zip(clip, masks, strict=True)]
    )
    is_coloured = np.abs(colours - np.median(colours, axis=0)).max() <= _COLOUR_LEVELS
    centres = 0.5 + np.array([ndimage.center_of_mass(b * (b > 0.3)) for b in brightness])
    fits = [_fit(centres[:, axis] - radius, sides[axis] - 2 * radius) for axis in range(2)]
    speed = np.hypot(*(velocity for velocity, _ in fits)) / sides.min()
    is_steady = np.hypot(*(errors for _, errors in fits)).max() <= _PATH_PIXELS
    is_steady &= (1 - _SPEED_SLACK) * SPEEDS[0] <= speed <= (1 + _SPEED_SLACK) * SPEEDS[1]
    found = {"one shape": True, "colour": bool(is_coloured), "speed": bool(is_steady)}
    return found | {"all": all(found.values())}


def fractions(clips: np.ndarray) -> dict[str, float]:
    readings = [read(clip) for clip in clips]
    return {name: float(np.mean([each[name] for each in readings])) for name in readings[0]}


def _fit(positions: np.ndarray, room: float) -> tuple[float, np.ndarray]:
    """Returns the velocity of the nearest bouncing path along one axis, and its errors."""
    velocities, shifts = np.linspace(-0.25, 0.25, 221) * room, np.linspace(-1, 1, 21)
    free = positions[0] + shifts[:, None] + velocities[:, None, None] * np.arange(len(positions))
    errors = room - np.abs(free % (2 * room) - room) - positions
    best = np.unravel_index(np.argmin((errors**2).sum(axis=-1)), errors.shape[:2])
    return velocities[best[0]], errors[best]
