"""Sampling given a part of the result, or from a noised image, with no training."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from diffuse.diffusion.denoisers import Denoiser
from diffuse.diffusion.network import per_example
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.shapes import Batched, Times

_ITERATIONS = 2
# Added to a gain that runs from 0 to 1. Below it, a network's Jacobian is mostly its own error.
_DAMPING = 1e-3
_Search = tuple[Batched, Batched, Batched, Batched]


class Known(NamedTuple):
    """The means of some square blocks of each example. Blocks of side 1 are pixels.

    Attributes:
        values: Each block is filled with its mean.
        where: True in the blocks that are known.
        limit: Values are clipped to ±limit before they are averaged, in blocks whose mean is
            within it. It serves models that draw black and white beyond the pixels' range.
    """

    values: Batched
    where: Bool[Array, "batch height width 1"]
    side: int = 1
    limit: float = np.inf

    def part(self, x: Batched) -> Batched:
        """Projects onto what is known."""
        batch, height, width, channels = x.shape
        blocks = x.reshape(batch, height // self.side, self.side, -1, self.side, channels)
        means = jnp.broadcast_to(blocks.mean(axis=(2, 4), keepdims=True), blocks.shape)
        return jnp.where(self.where, means.reshape(batch, height, width, channels), 0)

    def error(self, x: Batched) -> Batched:
        """Returns the least change that makes `x` agree."""
        seen = jnp.where(jnp.abs(self.values) <= self.limit, x.clip(-self.limit, self.limit), x)
        return self.part(self.values - seen)


def posterior_guidance(denoise: Denoiser, process: Process, known: Known) -> Denoiser:
    """Conditions a denoiser on what is known: moment matching, from arXiv 2405.13712.

    The data's covariance given x is proportional to the denoiser's Jacobian. Through it, an error
    in the known part also moves the rest, as in Gaussian regression.
    """

    def given_known(x: Batched, t: Times, end: Times | None = None) -> Prediction:
        def predict(x: Batched) -> tuple[Batched, Prediction]:
            prediction = denoise(x, t, end)
            return prediction.data, prediction

        data, pull_back, prediction = jax.vjp(predict, x, has_aux=True)
        alpha, sigma = process.path.scales(per_example(t, x))

        def improve(turn: Array, search: _Search) -> _Search:
            """One step of conjugate residuals. A move has an `effect` on the known part."""
            data, error, last_move, last_effect = search
            move = alpha * pull_back(error)[0]
            effect = known.part(move) + _DAMPING * error
            repeated = _along(effect, last_effect)
            move, effect = move - repeated * last_move, effect - repeated * last_effect
            length = _along(error, effect)
            return data + length * move, error - length * effect, move, effect

        start = data, known.error(data), jnp.zeros_like(x), jnp.zeros_like(x)
        data = jax.lax.fori_loop(0, _ITERATIONS, improve, start)[0]
        data += known.error(data)
        # With no noise left, x says nothing of it, and the network's own estimate stands.
        noise = jnp.where(sigma > 0, (x - alpha * data) / sigma, prediction.noise)
        return prediction._replace(data=data, noise=noise)

    return given_known


def _along(x: Batched, direction: Batched) -> Float[Array, "batch 1 1 1"]:
    """Returns the multiple of `direction` that is nearest to `x`, for each example."""
    product, square = (
        jnp.sum(direction * other, axis=(1, 2, 3), keepdims=True) for other in (x, direction)
    )
    return product / (square + 1e-12)


def times_from(
    process: Process, times: Float[np.ndarray, " times"], strength: float
) -> Float[np.ndarray, " fewer"]:
    """Returns the part of a grid that starts where σ/(α + σ) is `strength`, as in SDEdit.

    That paper (arXiv 2108.01073) names a time. A fraction of noise means the same on every path.
    """
    if strength in (0, 1):
        return times if strength else times[-1:]
    with jax.ensure_compile_time_eval():
        start = float(process.path.time_at(jnp.asarray(strength / (1 - strength))))
    start = min(max(start, process.time_range[0]), times[0])
    # A sliver of a first step would upset the solvers that extrapolate from it.
    later = times[1:][times[1:] + 0.25 * -np.diff(times) < start]
    return np.concatenate([[start], later if len(later) else times[-1:]])
