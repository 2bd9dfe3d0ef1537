"""PSNR and SSIM: how near each sample is to the one image that it should be."""

import numpy as np

_SSIM_WINDOW = 7


class FidelityStream:
    """Takes samples and their ground truths in batches.

    Args:
        low, high: The range of the values, for all channels or for each.
    """

    def __init__(self, low: np.ndarray | float, high: np.ndarray | float) -> None:
        self._low = np.asarray(low, np.float64)
        self._range = np.where(high > self._low, high - self._low, 1)
        self._error, self._observed = 0.0, 0.0
        self._similarities: list[float] = []
        self._hidden_error, self._hidden_fraction = 0.0, 0.0

    def add(
        self, samples: np.ndarray, truths: np.ndarray, hidden: np.ndarray | None = None
    ) -> None:
        """`hidden` marks the pixels that the model was not given. NaN is left out."""
        from scipy.ndimage import minimum_filter  # They are slow to load.
        from skimage.metrics import structural_similarity

        odd_sides = [side - 1 + side % 2 for side in truths.shape[1:-1]]
        window = min(_SSIM_WINDOW, min(odd_sides, default=1))
        for row, pair in enumerate(zip(samples, truths, strict=True)):
            sample, truth = ((image - self._low) / self._range for image in pair)
            observed = ~np.isnan(sample - truth)
            sample, truth = np.where(observed, sample, 0), np.where(observed, truth, 0)
            error = np.square(sample - truth)
            self._error += error.mean()
            self._observed += observed.mean()
            if hidden is not None:
                self._hidden_error += (error * hidden[row][..., None]).mean()
                self._hidden_fraction += (observed * hidden[row][..., None]).mean()
            if window > 1:
                _, local = structural_similarity(
                    sample, truth, win_size=window, data_range=1, channel_axis=-1, full=True
                )
                # Only windows that lie within the example, and hold no gap.
                sides = (window,) * (truth.ndim - 1) + (1,)
                if (whole := minimum_filter(observed, sides, mode="constant")).any():
                    self._similarities.append(local[whole].mean())

    def result(self) -> dict[str, float]:
        """PSNR is that of the mean error, since one exact image would make a mean PSNR infinite."""
        scores = {"psnr": _decibels(self._error / self._observed)}
        if self._similarities:
            scores["ssim"] = float(np.mean(self._similarities))
        if self._hidden_fraction:
            scores["psnr_hidden"] = _decibels(self._hidden_error / self._hidden_fraction)
            scores["hidden_fraction"] = float(self._hidden_fraction / self._observed)
        return scores


def _decibels(squared_error: float) -> float:
    return float(-10 * np.log10(squared_error)) if squared_error else np.inf
