"""Generated video: one coloured shape that moves at a constant speed, and bounces off the walls."""

import colorsys
import dataclasses

import numpy as np

from diffuse.data.dataset import Dataset, Reader, column, digest
from diffuse.data.query import Query
from diffuse.data.sources import parse_options, random_state
from diffuse.errors import UserError

SHAPES = ("circle", "square", "diamond")
SIZE = 0.16
"""A circle's radius, over the frame's shorter side. Every centre stays this far from the walls."""
SPEEDS = (0.05, 0.1)
"""The range of the distance covered in a frame, in the same unit."""
# Raise this with any change to the clips, so that runs refuse to resume on others.
_VERSION = 1
_FRAMES, _SIDE, _HELD_OUT_COUNT = 8, 32, 1_000


@dataclasses.dataclass(frozen=True)
class _Options:
    count: int = 100_000
    seed: int = 0


def clip(
    shape: str, frames: int, sides: tuple[int, ...], random: np.random.RandomState
) -> np.ndarray:
    """Returns uint8 frames. Edges are smooth, so that motion shows within a pixel."""
    radius, angle = SIZE * min(sides), random.uniform(0, 2 * np.pi)
    velocity = random.uniform(*SPEEDS) * min(sides) * np.array([np.sin(angle), np.cos(angle)])
    room = np.array(sides) - 2 * radius
    free = random.uniform(0, room) + np.arange(frames)[:, None] * velocity
    centres = (radius + room - np.abs(free % (2 * room) - room)).astype(np.float32)
    y = np.abs(np.arange(0.5, sides[0], dtype="f4")[:, None] - centres[:, :1, None])
    x = np.abs(np.arange(0.5, sides[1], dtype="f4") - centres[:, 1:, None])
    if shape == "circle":
        depth = radius - np.sqrt(x * x + y * y)
    elif shape == "square":
        depth = 0.9 * radius - np.maximum(x, y)
    else:
        depth = (1.1 * radius - x - y) * 0.5**0.5
    cover, colour = np.clip(depth + 0.5, 0, 1), colorsys.hsv_to_rgb(random.uniform(), 0.8, 255)
    return np.stack([(cover * level + 0.5).astype(np.uint8) for level in colour], axis=-1)


def open_bouncing_shapes(query: Query) -> Dataset:
    """The shape is the class."""
    options, split = parse_options(query, _Options(), "val", _HELD_OUT_COUNT, "video")
    frames, (*sides, channels) = query.length or _FRAMES, query.shape((_SIDE, _SIDE, 3))
    if channels != 3:
        raise UserError(f"{query.name} has 3 channels, not {channels}. Leave the channels unset.")

    def clip_at(row: int) -> np.ndarray:
        random = random_state(options.seed, split, row)
        return clip(SHAPES[row % len(SHAPES)], frames, tuple(sides), random)

    columns = {
        "image": column(clip_at, (frames, *sides, 3), np.uint8),
        "label": lambda rows: (rows % len(SHAPES)).astype(np.int32),
    }
    reader = Reader.of(options.count, columns)
    settings = dataclasses.asdict(options), split, frames, sides
    return Dataset(
        reader, query.info(reader, digest("bouncing_shapes", _VERSION, *settings), SHAPES)
    )
