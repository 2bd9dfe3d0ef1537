"""Sampling given a part of the result, or from a noised image, with no training."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from diffuse.diffusion.network import Batched
from diffuse.diffusion.process import CorruptionProcess
from diffuse.diffusion.steering import MomentMatching

# What is known is exact, and moment matching needs some noise on it.
_NOISE_STD = 1e-3


class Inpainting(flax.struct.PyTreeNode):
    """A measurement of the means of some blocks.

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

    @classmethod
    def posterior(cls) -> MomentMatching:
        """Returns the guidance that is given one of these as what was observed."""
        return MomentMatching(jax.tree_util.Partial(_misfit), operator_iterations=2)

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
        return self.part(self.values - x - jax.lax.stop_gradient(seen - x))


def _misfit(x: Batched, known: Inpainting) -> Float[Array, "batch values"]:
    return -known.error(x).reshape(len(x), -1) / _NOISE_STD


def times_from(
    process: CorruptionProcess, times: Float[np.ndarray, " times"], strength: float
) -> Float[np.ndarray, " fewer"]:
    """Returns the part of a grid that starts where σ/(α + σ) is `strength`, as in SDEdit.

    That paper (arXiv 2108.01073) names a time. A fraction of noise means the same on every path.
    """
    if strength in (0, 1):
        return times if strength else times[-1:]
    if process.is_absorbing:
        return times * process.time_at(strength)
    with jax.ensure_compile_time_eval():
        start = float(process.path.time_at(jnp.asarray(strength / (1 - strength))))
    start = min(max(start, process.time_range[0]), times[0])
    # A sliver of a first step would upset the solvers that extrapolate from it.
    later = times[1:][times[1:] + 0.25 * -np.diff(times) < start]
    return np.concatenate([[start], later if len(later) else times[-1:]])
