"""Whether two sets of rows come from one distribution: a distance, and a classifier's accuracy."""

import math

import numpy as np
import numpy.typing as npt

from diffuse.errors import UserError
from diffuse.scores import gaps
from diffuse.scores.manifolds import squared_distances

FEWEST_ROWS = 4
_DIRECTIONS = 256
_MOST_ROWS, _FOLDS, _CENTRES = 10_000, 5, 256
# Small sets are tested several times, on other folds and other rows of the larger side.
_ROWS_OF_ALL_ROUNDS, _MOST_ROUNDS = 1000, 8
# Kernel widths, in median distances between rows, and ridges, in the largest eigenvalue.
_WIDTHS, _RIDGES = (1 / 24, 1 / 12, 1 / 6, 1 / 3, 1), np.logspace(-7, 0, 15)


def sliced_wasserstein(real: npt.ArrayLike, fake: npt.ArrayLike, seed: int = 0) -> float:
    """Returns the root mean square of the 2-Wasserstein distance along random directions.

    Columns are in stds of `real`. A shift of length s in D dimensions gives s/√D.
    """
    x, y = _standardised(real, fake, seed)
    random, width = np.random.default_rng(seed), x.shape[1]
    # Whole orthonormal bases weigh every direction alike. Independent ones do so only on average.
    bases = random.normal(size=(math.ceil(_DIRECTIONS / width), width, min(width, _DIRECTIONS)))
    directions = np.concatenate(np.linalg.qr(bases).Q, axis=1).T
    # Both quantile functions are constant between these levels.
    levels = np.union1d(*(np.arange(len(side) + 1) / len(side) for side in (x, y)))
    of_x, of_y = (((levels[:-1] + levels[1:]) / 2 * len(side)).astype(int) for side in (x, y))
    squares = [
        np.diff(levels) @ (np.sort(x @ direction)[of_x] - np.sort(y @ direction)[of_y]) ** 2
        for direction in directions
    ]
    return math.sqrt(np.mean(squares))


def c2st(real: npt.ArrayLike, fake: npt.ArrayLike, seed: int = 0) -> float:
    """Returns how often a classifier tells the sides of rows that it has not seen (1610.06545).

    It is 0.5 for one distribution, and lower if `fake` copies `real`. The sides are cut to one
    size, of at most 10,000, and each row is held out once.
    """
    sides, random = _standardised(real, fake, seed), np.random.default_rng(seed)
    count = min(*map(len, sides), _MOST_ROWS)
    rounds = min(math.ceil(_ROWS_OF_ALL_ROUNDS / count), _MOST_ROUNDS)
    draws = ([side[random.permutation(len(side))[:count]] for side in sides] for _ in range(rounds))
    return float(np.mean([_accuracy(_whitened(np.concatenate(draw)), random) for draw in draws]))


def _standardised(real: npt.ArrayLike, fake: npt.ArrayLike, seed: int) -> list[np.ndarray]:
    """Leaves out empty rows and columns, and puts the mean in the gaps, which both sides get."""
    x, y = (np.asarray(side, np.float64) for side in (real, fake))
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or np.isinf(x).any() or np.isinf(y).any():
        raise UserError(
            f"The sides are {x.shape} and {y.shape}. Give both as rows of one width, with no "
            "infinite value."
        )
    observed = ~np.isnan(x).all(axis=0) & ~np.isnan(y).all(axis=0)
    x, y = (side[~np.isnan(side[:, observed]).all(axis=1)][:, observed] for side in (x, y))
    if (fewest := min(len(x), len(y))) < FEWEST_ROWS:
        raise UserError(f"Each side needs {FEWEST_ROWS} examples or more, and one has {fewest}.")
    mean, std = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
    # A constant column is measured by its own size.
    std = np.where(std > 1e-7 * np.abs(mean), std, np.where(mean, np.abs(mean), 1))
    return [np.nan_to_num((side - mean) / std) for side in gaps.shared(x, y, seed)]


def _whitened(rows: np.ndarray) -> np.ndarray:
    """A thin direction then counts as much as a wide one. It does not know the rows' sides."""
    rows = rows.clip(*np.percentile(rows, [0.5, 99.5], axis=0))
    rows -= rows.mean(axis=0)
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    # With few rows for their width, the thinnest directions are thin by chance.
    least = variances.mean() * max((rows.shape[1] / len(rows)) ** 0.5 / 4, 1e-4)
    return rows @ axes / np.sqrt(np.maximum(variances, 0) + least + 1e-12)


def _accuracy(rows: np.ndarray, random: np.random.Generator) -> float:
    """Ridge regression on Gaussian kernels, whose width and ridge each fold chooses for itself.

    The first half of the rows is one side. The folds share their Gram matrices, for want of which
    scikit-learn's search would take a minute.
    """
    signs = np.repeat([1.0, -1.0], len(rows) // 2)
    folds = np.tile(np.arange(len(rows) // 2) % _FOLDS, 2)
    centres = rows[random.permutation(len(rows))[: min(_CENTRES, len(rows) // 2)]]
    squares = squared_distances(rows, centres)
    squares /= np.median(squares[:: max(len(rows) // 1000, 1)]) or squares.max() or 1
    least_errors, guesses = np.full(_FOLDS, np.inf), np.zeros(len(rows))
    for width in _WIDTHS:
        features = np.exp(np.maximum(squares / (-2 * width**2), -50))
        features -= features.mean(axis=0)
        gram, moment = features.T @ features, signs @ features
        for fold in np.unique(folds):
            held, count = features[folds == fold], np.count_nonzero(folds != fold)
            values, vectors = np.linalg.eigh(gram - held.T @ held)
            along = (moment - signs[folds == fold] @ held) @ vectors
            inverse = 1 / (values + _RIDGES[:, None] * values[-1] + 1e-9)
            residual = count - (2 * inverse - values * inverse**2) @ along**2
            # Generalised cross-validation (Golub, Heath and Wahba, 1979).
            errors = residual / (count - (values * inverse).sum(axis=1)) ** 2
            if errors.min() < least_errors[fold]:
                least_errors[fold] = errors.min()
                guesses[folds == fold] = held @ (vectors @ (inverse[errors.argmin()] * along))
    return float(np.mean(np.sign(guesses) * signs + 1) / 2)
