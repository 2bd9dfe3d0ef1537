"""Finds the training examples nearest to each sample, to show whether a model copies them."""

import dataclasses
import math
from typing import Any

import numpy as np

from diffuse import kinds, pictures, pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pretrained.features.extractors import PixelFeatures
from diffuse.scores.extraction import (
    ImageStream,
    Values,
    check_has_pixels,
    choose,
    fitted,
    with_gaps,
)
from diffuse.scores.manifolds import squared_distances
from diffuse.utils.progress import Progress

# A near copy is at most a third as far from its nearest example as from its tenth nearest. Against
# the second nearest, any example that the training set repeats would hide its own copies.
_NEAR_COPY_RATIO = 1 / 3
_YARDSTICK_RANK = 10
_LARGEST_SIDE = 32
# In few dimensions honest samples come that close by chance, so the limit falls until this
# fraction of them would pass it.
_FALSE_ALARMS = 0.005
_MOST_UNSEEN, _FEWEST_UNSEEN = 500, 50
_LEAST_OVERLAP = 0.75


@dataclasses.dataclass(frozen=True)
class NearCopies:
    """How close some samples come to the training set.

    Attributes:
        fraction: The fraction of samples that are near copies.
        ratios: Each sample's distance to its nearest example, over that to its tenth nearest.
        nearest: For each sample, the positions of its nearest examples, nearest first.
        picture: A uint8 HWC grid. Each row is a sample and then its neighbours, mirrored where
            that is closer. The most suspect samples come first.
        limit: The largest ratio of a near copy.
        real_ratios: Those of real examples in the samples' place. Images have none.
    """

    fraction: float
    ratios: np.ndarray
    nearest: np.ndarray
    picture: np.ndarray
    limit: float
    real_ratios: np.ndarray

    @property
    def scalars(self) -> dict[str, float]:
        """`closer_share` is how often a sample's ratio is below a real example's. 0.5 is fair."""
        found = {"near_copy_share": self.fraction}
        if len(real := self.real_ratios):
            found["near_copy_share_real"] = float(np.mean(real <= self.limit))
            found["closer_share"] = float(np.mean(np.sign(real - self.ratios[:, None]) + 1) / 2)
        return found


def memorisation(
    samples: np.ndarray,
    training: Dataset,
    *,
    unseen: Dataset | None = None,
    neighbours: int = 5,
    rows: int = 16,
) -> NearCopies:
    """Compares samples with every training example, and images with their mirror images too.

    Distances are Euclidean, on pixels averaged down to at most 32 × 32, or for other kinds on
    `Values`. Floats are first standardised by the training set's channel statistics.

    Args:
        training: It is read once, a batch at a time.
        unseen: Real examples that were not trained on. For kinds other than images, they show how
            close honest samples come. With too few, training examples are compared with the rest.
        neighbours: How many neighbours the picture shows beside a sample.
        rows: How many samples the picture shows.
    """
    check_has_pixels(training)
    if training.info.kind.vocabulary_size:
        raise UserError("Memorisation measures distances, and tokens have none. Leave it out.")
    shape, dtype = tuple(training.info.image_shape), "float32" if training.info.floats else "uint8"
    if samples.dtype != dtype or samples.shape[1:] != shape or not len(samples):
        raise UserError(
            f"The samples are {samples.dtype} {samples.shape}, and must be {dtype} examples of the "
            f"training set's shape, {shape}."
        )
    if min(neighbours, rows) < 1:
        raise UserError("The picture needs at least 1 row and 1 neighbour.")
    extractor: Any
    if isinstance(training.info.kind, kinds.Image):
        extractor = fitted(PixelFeatures(min(max(shape[:2]), _LARGEST_SIDE)), training)
        # Mirroring the samples is the same as mirroring the training set, and is done only once.
        views, selves = [samples, samples[:, :, ::-1]], np.arange(0)
        # The floor lies above rounding, and below a change of one level in one pixel.
        floor = 1e-5
    else:
        extractor, (real, selves) = fitted(Values(), training), _stand_ins(training, unseen)
        views = [np.concatenate([samples, real])]
        floor = 1e-7 * math.sqrt(extractor.width(shape[-1]))
    features = [with_gaps(extractor, view).astype(np.float64) for view in views]
    count, selves = max(neighbours, _YARDSTICK_RANK), np.r_[np.full(len(samples), -1), selves]
    distances, positions, mirrored = _search(features, selves, training, extractor, count)
    nearby = distances[:, :_YARDSTICK_RANK]
    yardstick = np.where(np.isfinite(nearby), nearby, 0).max(axis=1)
    if len(training) == 1:
        # With no other example to measure by, a flat one of the sample's mean stands in.
        flat = np.nan_to_num(features[0])
        yardstick = np.linalg.norm(flat - flat.mean(1, keepdims=True), axis=1)
    ratios = np.where(distances[:, 0] < floor, 0.0, distances[:, 0] / np.maximum(yardstick, floor))
    ratios, real_ratios = np.split(ratios, [len(samples)])
    real_ratios = real_ratios[np.isfinite(real_ratios)]
    positions, mirrored = (x[: len(samples), :neighbours] for x in (positions, mirrored))

    cells = []
    for row in np.argsort(ratios, kind="stable")[:rows]:
        found = training.read(positions[row], fields=["image"])["image"]
        pairs = zip(found, mirrored[row], strict=True)
        cells.append([samples[row], *(x[:, ::-1] if flip else x for x, flip in pairs)])
    picture = _picture(np.array(cells), training.info.kind, extractor.provenance.scale)
    limit = _limit(real_ratios)
    fraction = float(np.mean(ratios <= limit))
    return NearCopies(fraction, ratios, positions, picture, limit, real_ratios)


def _stand_ins(training: Dataset, unseen: Dataset | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns real examples, and the position of each in the training set, or -1."""
    fewest = 1 if training.recording else _FEWEST_UNSEEN  # Its windows overlap one another.
    source = unseen if unseen is not None and len(unseen) >= fewest else training
    rows = choose(len(source), _MOST_UNSEEN)
    selves = rows if source is training else np.full(len(rows), -1)
    return source.read(rows, fields=["image"])["image"], selves


def _limit(real_ratios: np.ndarray) -> float:
    """Where data is locally uniform in D dimensions, an honest ratio to the power D is Beta(1, 9).

    The median gives D, from few examples and whatever some repeated ones do.
    """
    if not len(distinct := real_ratios[real_ratios > 0]):
        return _NEAR_COPY_RATIO
    rare, usual = (1 - (1 - p) ** (1 / (_YARDSTICK_RANK - 1)) for p in (_FALSE_ALARMS, 0.5))
    return min(float(np.median(distinct)) ** math.log(rare, usual), _NEAR_COPY_RATIO)


def _picture(rows: np.ndarray, kind: kinds.Kind, scale: pictures.Scale | None) -> np.ndarray:
    if scale is None and isinstance(kind, kinds.Image):
        return pixels.grid(pixels.displayable(np.concatenate(rows)), columns=rows.shape[1])
    groups = (
        kind.columns("near" if rank else "sample", rows[:, rank], scale)
        for rank in range(rows.shape[1])
    )
    return pictures.cards(pictures.by_channel(*groups)).grid(per_row=1)


def _search(
    views: list[np.ndarray],
    selves: np.ndarray,
    training: Dataset,
    extractor: PixelFeatures | Values,
    count: int,
) -> list[np.ndarray]:
    """Returns the distances and positions of each sample's nearest examples, and by which view."""
    shape = len(views[0]), min(count, len(training))
    best = [np.full(shape, np.inf), np.zeros(shape, np.int64), np.zeros(shape, np.int64)]
    done = 0
    with Progress("Nearest training examples", len(training)) as progress:
        for batch in ImageStream.of(training).batches:
            features = with_gaps(extractor, batch)
            squares = np.stack([_squares_where_observed(view, features) for view in views])
            positions = np.broadcast_to(done + np.arange(len(batch)), squares.shape[1:])
            squares[:, positions == selves[:, None]] = np.inf
            # An example counts once, by the view that is closest.
            new = np.sqrt(squares.min(axis=0)), positions, squares.argmin(axis=0)
            # Of a large set, few batches change a row.
            rows = new[0].min(axis=1) < best[0][:, -1]
            pooled = [np.c_[old[rows], found[rows]] for old, found in zip(best, new, strict=True)]
            order = np.argsort(pooled[0], axis=1, kind="stable")[:, : best[0].shape[1]]
            for old, field in zip(best, pooled, strict=True):
                old[rows] = np.take_along_axis(field, order, axis=1)
            done += len(batch)
            progress.update(done)
    return best


def _squares_where_observed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Scales the distance over what both rows have up to all that `a` has."""
    has_a, has_b = (~np.isnan(rows) for rows in (a, b))
    if has_a.all() and has_b.all():
        return squared_distances(a, b)
    a, b = np.nan_to_num(a), np.nan_to_num(b).astype(np.float64)
    squares = np.maximum(a**2 @ has_b.T + has_a @ (b**2).T - 2 * a @ b.T, 0)
    overlap = has_a.astype(np.float64) @ has_b.T / np.maximum(has_a.sum(axis=1, keepdims=True), 1)
    # On a few values, any two rows may agree.
    return np.where(overlap >= _LEAST_OVERLAP, squares / np.maximum(overlap, 1e-9), np.inf)
