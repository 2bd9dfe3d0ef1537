"""Sampling given a part of the result, or from a noised image, with no training."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from diffuse.diffusion.guidance import ConditionalDenoiser
from diffuse.diffusion.network import Batched, Times, per_example
from diffuse.diffusion.process import CorruptionProcess, Prediction, Process

_ITERATIONS = 2
# Added to a gain that runs from 0 to 1. Below it, a network's Jacobian is mostly its own error.
_DAMPING = 1e-3
_Search = tuple[Batched, Batched, Batched, Batched]


class Inpainting(flax.struct.PyTreeNode):
    """Posterior guidance by moment matching (arXiv 2405.13712), given the means of some blocks.

    The data's covariance given x is proportional to the denoiser's Jacobian. Through it, an error
    in the known part also moves the rest, as in Gaussian regression.

    Attributes:
        values: Each block is filled with its mean.
        where: True in the blocks that are known.
        side: Of a block, along each axis but the channels. Blocks of side 1 are single values.
        limit: Values are clipped to ±limit before they are averaged, in blocks whose mean is
            within it. It serves models that put black and white beyond the pixels' range.
    """

    values: Batched
    where: Bool[Array, "batch ..."]
    side: int = flax.struct.field(pytree_node=False, default=1)
    limit: float = flax.struct.field(pytree_node=False, default=np.inf)

    def __call__(self, denoise: ConditionalDenoiser, process: Process) -> ConditionalDenoiser:
        def guided(
            x: Batched, t: Times, labels: dict[str, Array], end: Times | None = None
        ) -> Prediction:
            def predict(x: Batched) -> tuple[Batched, Prediction]:
                prediction = denoise(x, t, labels, end)
                return prediction.data, prediction

            data, pull_back, prediction = jax.vjp(predict, x, has_aux=True)
            alpha, _ = process.path.scales(per_example(t, x))

            def improve(iteration: Array, search: _Search) -> _Search:
                """One step of conjugate residuals. A move has an `effect` on the known part."""
                data, error, last_move, last_effect = search
                move = alpha * pull_back(error)[0]
                effect = self.part(move) + _DAMPING * error
                repeated = _along(effect, last_effect)
                move, effect = move - repeated * last_move, effect - repeated * last_effect
                length = _along(error, effect)
                return data + length * move, error - length * effect, move, effect

            start = data, self.error(data), jnp.zeros_like(x), jnp.zeros_like(x)
            data = jax.lax.fori_loop(0, _ITERATIONS, improve, start)[0]
            return process.with_data(prediction, x, t, data + self.error(data))

        return guided

    def imposed(self, x: Batched) -> Batched:
        """Returns the nearest batch that agrees with what is known."""
        return jnp.where(self.where, self.values, x) if self.side == 1 else x + self.error(x)

    def part(self, x: Batched) -> Batched:
        """Projects onto what is known."""
        sides = [size for side in x.shape[1:-1] for size in (side // self.side, self.side)]
        blocks = x.reshape(len(x), *sides, x.shape[-1])
        means = blocks.mean(axis=range(2, blocks.ndim - 1, 2), keepdims=True)
        return jnp.where(self.where, jnp.broadcast_to(means, blocks.shape).reshape(x.shape), 0)

    def error(self, x: Batched) -> Batched:
        """Returns the least change that makes `x` agree."""
        seen = jnp.where(jnp.abs(self.values) <= self.limit, x.clip(-self.limit, self.limit), x)
        return self.part(self.values - seen)


def _along(x: Batched, direction: Batched) -> Float[Array, "batch ..."]:
    """Returns the multiple of `direction` that is nearest to `x`, for each example."""
    product, square = (
        jnp.sum(direction * other, axis=range(1, x.ndim), keepdims=True) for other in (x, direction)
    )
    return product / (square + 1e-12)


def times_from(
    process: CorruptionProcess, times: Float[np.ndarray, " times"], strength: float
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
