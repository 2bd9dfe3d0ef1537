"""Finds the training examples nearest to each sample, to show whether a model copies them."""

import dataclasses

import numpy as np

from diffuse import kinds, pictures, pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pretrained.features.extractors import Extractor, PixelFeatures
from diffuse.scores.extraction import ImageStream, Values, check_has_pixels, fitted
from diffuse.scores.manifolds import squared_distances
from diffuse.utils.progress import Progress

# A near copy is at most a third as far from its nearest example as from its tenth nearest. Against
# the second nearest, any example that the training set repeats would hide its own copies.
_NEAR_COPY_RATIO = 1 / 3
_YARDSTICK_RANK = 10
_LARGEST_SIDE = 32


@dataclasses.dataclass(frozen=True)
class NearCopies:
    """How close some samples come to the training set.

    Attributes:
        fraction: The fraction of samples that are near copies.
        ratios: Each sample's distance to its nearest example, over that to its tenth nearest.
        nearest: For each sample, the positions of its nearest examples, nearest first.
        picture: A uint8 HWC grid. Each row is a sample and then its neighbours, mirrored where
            that is closer. The most suspect samples come first.
    """

    fraction: float
    ratios: np.ndarray
    nearest: np.ndarray
    picture: np.ndarray


def memorisation(
    samples: np.ndarray, training: Dataset, *, neighbours: int = 5, rows: int = 16
) -> NearCopies:
    """Compares samples with every training example, and images with their mirror images too.

    Distances are Euclidean, on pixels averaged down to at most 32 × 32, or for other kinds on
    `Values`. Floats are first standardised by the training set's channel statistics.

    Args:
        training: It is read once, a batch at a time.
        neighbours: How many neighbours the picture shows beside a sample.
        rows: How many samples the picture shows.
    """
    check_has_pixels(training)
    shape, dtype = tuple(training.info.image_shape), "float32" if training.info.floats else "uint8"
    if samples.dtype != dtype or samples.shape[1:] != shape or not len(samples):
        raise UserError(
            f"The samples are {samples.dtype} {samples.shape}, and must be {dtype} examples of the "
            f"training set's shape, {shape}."
        )
    if min(neighbours, rows) < 1:
        raise UserError("The picture needs at least 1 row and 1 neighbour.")
    if isinstance(training.info.kind, kinds.Image):
        extractor = fitted(PixelFeatures(min(max(shape[:2]), _LARGEST_SIDE)), training)
        # Mirroring the samples is the same as mirroring the training set, and is done only once.
        views = [samples, samples[:, :, ::-1]]
    else:
        extractor, views = fitted(Values(), training), [samples]
    features = [extractor(view)["pooled"].astype(np.float64) for view in views]
    count = max(neighbours, _YARDSTICK_RANK)
    distances, positions, mirrored = _search(features, training, extractor, count)
    yardstick = distances[:, :_YARDSTICK_RANK][:, -1]
    if len(training) == 1:
        # With no other example to measure by, a flat one of the sample's mean stands in.
        yardstick = np.linalg.norm(features[0] - features[0].mean(1, keepdims=True), axis=1)
    # The floor lies above rounding, and below a change of one level in one pixel.
    ratios = np.where(distances[:, 0] < 1e-5, 0.0, distances[:, 0] / np.maximum(yardstick, 1e-5))
    positions, mirrored = positions[:, :neighbours], mirrored[:, :neighbours]

    cells = []
    for row in np.argsort(ratios, kind="stable")[:rows]:
        found = training.read(positions[row], fields=["image"])["image"]
        pairs = zip(found, mirrored[row], strict=True)
        cells.append([samples[row], *(x[:, ::-1] if flip else x for x, flip in pairs)])
    picture = _picture(np.array(cells), training.info.kind, extractor.provenance.scale)
    return NearCopies(float(np.mean(ratios <= _NEAR_COPY_RATIO)), ratios, positions, picture)


def _picture(rows: np.ndarray, kind: kinds.Kind, scale: pictures.Scale | None) -> np.ndarray:
    if scale is None and isinstance(kind, kinds.Image):
        return pixels.grid(pixels.displayable(np.concatenate(rows)), columns=rows.shape[1])
    groups = (
        kind.columns("near" if rank else "sample", rows[:, rank], scale)
        for rank in range(rows.shape[1])
    )
    return pictures.cards(pictures.by_channel(*groups)).grid(per_row=1)


def _search(
    views: list[np.ndarray], training: Dataset, extractor: Extractor, count: int
) -> list[np.ndarray]:
    """Returns the distances and positions of each sample's nearest examples, and by which view."""
    best = [np.empty((len(views[0]), 0), dtype) for dtype in (np.float64, np.int64, np.int64)]
    done = 0
    with Progress("Nearest training examples", len(training)) as progress:
        for batch in ImageStream.of(training).batches:
            features = extractor(batch)["pooled"]
            squares = np.stack([squared_distances(view, features) for view in views])
            positions = np.broadcast_to(done + np.arange(len(batch)), squares.shape[1:])
            # An example counts once, by the view that is closest.
            new = np.sqrt(squares.min(axis=0)), positions, squares.argmin(axis=0)
            pooled = [np.concatenate(pair, axis=1) for pair in zip(best, new, strict=True)]
            order = np.argsort(pooled[0], axis=1, kind="stable")[:, :count]
            best = [np.take_along_axis(field, order, axis=1) for field in pooled]
            done += len(batch)
            progress.update(done)
    return best
