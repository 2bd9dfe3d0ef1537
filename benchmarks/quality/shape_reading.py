"""A rule that reads the colour, the shape and the place from an image of `captioned_shapes`."""

import functools
import itertools

import numpy as np

from diffuse.data.sources import captioned_shapes as scenes

LEAST_OVERLAP, MOST_COLOUR_ERROR, MOST_PLACE_ERROR = 0.8, 50, 0.1


@functools.cache
def outlines(shape: str, place: str, side: int) -> np.ndarray:
    """The shape at every likely size, and at every position near the place."""
    shifts = np.linspace(-MOST_PLACE_ERROR, MOST_PLACE_ERROR, 15)
    centres = scenes.PLACES[place] + np.array(list(itertools.product(shifts, repeat=2)))
    radii = np.linspace(0.14, 0.25, 12)
    return np.float32([scenes.coverage(shape, c, r, side) for c in centres for r in radii])


def read_scene(image: np.ndarray) -> scenes.Combination | None:
    """Says what an image shows, or None unless it is one clean shape on a plain background."""
    pixel, side = image.astype(np.float32), len(image)
    contrast = np.linalg.norm(pixel - np.median(pixel, axis=(0, 1)), axis=-1)
    if contrast.max() < 2 * MOST_COLOUR_ERROR:
        return None
    inside = contrast > 0.8 * contrast.max()
    errors = {
        name: np.linalg.norm(pixel[inside] - 0.94 * np.array(colour), axis=-1).mean()
        for name, colour in scenes.COLOURS.items()
    }
    covered = np.clip(contrast / np.median(contrast[inside]), 0, 1)
    covered *= covered > 0.1
    centre = (np.argwhere(covered > 0.5).mean(axis=0) + 0.5) / side
    place = min(scenes.PLACES, key=lambda name: np.abs(scenes.PLACES[name] - centre).max())
    overlaps = {}
    for shape in scenes.SHAPES:
        shared = np.minimum(every := outlines(shape, place, side), covered).sum(axis=(1, 2))
        overlaps[shape] = (shared / (every.sum(axis=(1, 2)) + covered.sum() - shared)).max()
    colour, shape = min(errors, key=errors.get), max(overlaps, key=overlaps.get)
    is_clean = errors[colour] < MOST_COLOUR_ERROR and overlaps[shape] > LEAST_OVERLAP
    return scenes.Combination(colour, shape, place) if is_clean else None
