"""Finds the training images nearest to each sample, to show whether a model copies them."""

import dataclasses

import numpy as np

from diffuse import pictures, pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pretrained.extractors import Extractor, PixelFeatures
from diffuse.scores.comparability import follow_scale
from diffuse.scores.extraction import ImageStream, check_has_pixels
from diffuse.scores.manifolds import squared_distances
from diffuse.utils.progress import Progress

# A near copy is at most a third as far from its nearest image as from its tenth nearest. Against
# the second nearest, any image that the training set repeats would hide its own copies.
_NEAR_COPY_RATIO = 1 / 3
_YARDSTICK_RANK = 10
_LARGEST_SIDE = 32


@dataclasses.dataclass(frozen=True)
class NearCopies:
    """How close some samples come to the training set.

    Attributes:
        share: The share of samples that are near copies.
        ratios: Each sample's distance to its nearest image, over that to its tenth nearest.
        nearest: For each sample, the positions of its nearest images, nearest first.
        picture: A uint8 HWC grid. Each row is a sample and then its neighbours, mirrored where
            that is closer. The most suspect samples come first.
    """

    share: float
    ratios: np.ndarray
    nearest: np.ndarray
    picture: np.ndarray


def memorisation(
    samples: np.ndarray, training: Dataset, *, neighbours: int = 5, rows: int = 16
) -> NearCopies:
    """Compares NHWC samples with every training image and its mirror image.

    Distances are Euclidean, on pixels averaged down to at most 32 × 32. Floats are first
    standardised by the training set's channel statistics.

    Args:
        samples: Images of the training set's shape.
        training: It is read once, a batch at a time.
        neighbours: How many neighbours the picture shows beside a sample.
        rows: How many samples the picture shows.
    """
    check_has_pixels(training)
    shape, dtype = tuple(training.info.image_shape), "float32" if training.info.floats else "uint8"
    if samples.dtype != dtype or samples.shape[1:] != shape or not len(samples):
        raise UserError(
            f"The samples are {samples.dtype} {samples.shape}, and must be {dtype} images of the "
            f"training set's shape, {shape}."
        )
    if min(neighbours, rows) < 1:
        raise UserError("The picture needs at least 1 row and 1 neighbour.")
    extractor = follow_scale(PixelFeatures(min(max(shape[:2]), _LARGEST_SIDE)), training)
    distances, positions, mirrored = _search(
        samples, training, extractor, max(neighbours, _YARDSTICK_RANK)
    )
    yardstick = distances[:, :_YARDSTICK_RANK][:, -1]
    if len(training) == 1:
        # With no other image to measure by, a flat one of the sample's own mean stands in.
        features = extractor(samples)["pooled"]
        yardstick = np.linalg.norm(features - features.mean(1, keepdims=True), axis=1)
    # The floor lies above rounding, and below a change of one level in one pixel.
    ratios = np.where(distances[:, 0] < 1e-5, 0.0, distances[:, 0] / np.maximum(yardstick, 1e-5))
    positions, mirrored = positions[:, :neighbours], mirrored[:, :neighbours]

    cells = []
    for row in np.argsort(ratios, kind="stable")[:rows]:
        found = training.read(positions[row], fields=["image"])["image"]
        flips = mirrored[row, :, None, None, None]
        cells.append([samples[row], *np.where(flips, found[:, :, ::-1], found)])
    picture = _draw(np.array(cells), extractor.provenance.scale)
    return NearCopies(float(np.mean(ratios <= _NEAR_COPY_RATIO)), ratios, positions, picture)


def _draw(rows: np.ndarray, scale: pictures.Scale | None) -> np.ndarray:
    if scale is None:
        return pixels.grid(pixels.displayable(np.concatenate(rows)), columns=rows.shape[1])
    groups = (
        pictures.columns("near" if rank else "sample", rows[:, rank], scale)
        for rank in range(rows.shape[1])
    )
    return pictures.cards(pictures.by_channel(*groups)).grid(per_row=1)


def _search(
    samples: np.ndarray, training: Dataset, extractor: Extractor, count: int
) -> tuple[np.ndarray, ...]:
    """Returns the distances, positions and mirroring of each sample's `count` nearest images."""
    # Mirroring the samples is the same as mirroring the training set, and is done only once.
    views = [extractor(x)["pooled"].astype(np.float64) for x in (samples, samples[:, :, ::-1])]
    best = [np.empty((len(samples), 0), dtype) for dtype in (np.float64, np.int64, bool)]
    done = 0
    with Progress("Nearest training images", len(training)) as progress:
        for images in ImageStream.of(training).batches:
            features = extractor(images)["pooled"]
            plain, flipped = (squared_distances(view, features) for view in views)
            positions = np.broadcast_to(done + np.arange(len(images)), plain.shape)
            # An image counts once, at the closer of its two orientations.
            new = np.sqrt(np.minimum(plain, flipped)), positions, flipped < plain
            pooled = [np.concatenate(pair, axis=1) for pair in zip(best, new, strict=True)]
            order = np.argsort(pooled[0], axis=1, kind="stable")[:, :count]
            best = [np.take_along_axis(field, order, axis=1) for field in pooled]
            done += len(images)
            progress.update(done)
    return tuple(best)
