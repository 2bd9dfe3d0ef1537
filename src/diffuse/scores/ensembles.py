"""Scores of ensemble forecasts, by lead, as WeatherBench defines them."""

from collections.abc import Sequence

import numpy as np

from diffuse.utils.trees import Json


def fair_crps(members: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The CRPS of each value, with no bias from the number of members, which are the first axis.

    One member has its absolute error.
    """
    count, errors = len(members), np.sort(members - truth, axis=0)
    ranks = (2 * np.arange(1, count + 1) - count - 1) / max(count * (count - 1), 1)
    return np.abs(errors).mean(axis=0) - np.tensordot(ranks, errors, 1)


class EnsembleScores:
    """Sums over the starts that it is given. A value that is NaN on either side is left out.

    `weights` broadcast over a frame. `ranks` weighs, for each channel, how many members lay below
    the truth.
    """

    def __init__(self, members: int, leads: int, channels: int, weights: np.ndarray) -> None:
        self.members, self._weights = members, weights
        self.ranks = np.zeros((channels, members + 1))
        self._sums = np.zeros((5, leads, channels))

    def add(self, forecast: np.ndarray, truth: np.ndarray, last: np.ndarray) -> None:
        """Takes one start: (members, leads, *frame), (leads, *frame), and the last known frame."""
        for lead, actual in enumerate(truth.astype(np.float64)):
            members = forecast[:, lead].astype(np.float64)
            error = members.mean(axis=0) - actual
            variance = members.var(axis=0, ddof=min(self.members - 1, 1))
            values = [np.ones_like(error), fair_crps(members, actual), error**2, variance]
            weights = np.where(np.isnan(error), 0, self._weights).reshape(-1, error.shape[-1])
            for index, each in enumerate([*values, np.abs(last - actual)]):
                weighted = weights * np.nan_to_num(each).reshape(weights.shape)
                self._sums[index, lead] += weighted.sum(axis=0)
            # Members that equal the truth, as where no rain falls, count half.
            ranks = ((members < actual).sum(axis=0) + (members <= actual).sum(axis=0)) // 2
            for channel, counts in enumerate(self.ranks):
                own = ranks[..., channel].ravel()
                counts += np.bincount(own, weights[:, channel], len(counts))

    @property
    def has_truth(self) -> bool:
        return bool(self._sums[0].any())

    def by_lead(self, channel: int | None = None) -> dict[str, np.ndarray]:
        """In the data's units, for one channel or all. They are NaN where there is no truth."""
        sums = self._sums.sum(axis=-1) if channel is None else self._sums[..., channel]
        with np.errstate(divide="ignore", invalid="ignore"):
            crps, squares, variance, persistence = sums[1:] / sums[0]
            ratio = np.sqrt(variance / (squares - variance / self.members))
        return {
            "crps": crps,
            "rmse": np.sqrt(squares),
            "spread_skill": ratio if self.members > 1 else np.full_like(ratio, np.nan),
            "persistence_mae": persistence,
        }

    def to_json(self, names: Sequence[str] = ()) -> Json:
        """Several channels also get their own lists, under `variables`."""

        def lists(channel: int | None) -> Json:
            scores = self.by_lead(channel).items()
            return {k: [float(x) if np.isfinite(x) else None for x in v] for k, v in scores}

        names = names or [str(channel) for channel in range(len(self.ranks))]
        each = {name: lists(channel) for channel, name in enumerate(names)}
        return lists(None) | ({"variables": each} if len(names) > 1 else {})
