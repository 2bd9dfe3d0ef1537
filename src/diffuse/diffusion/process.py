"""A process joins a path, a parameterization and a clock, for training and sampling both."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from diffuse.diffusion.clocks import Clock, LinearClock
from diffuse.diffusion.network import Labels, Network, Output, per_example
from diffuse.diffusion.parameterizations import Parameterization, Velocity
from diffuse.diffusion.paths import LinearPath, Path
from diffuse.diffusion.shapes import Batched, PerExample, Times

# How far to stay from a singular end, as a share of the path's length. They are SiT's margins.
_DATA_MARGIN, _NOISE_MARGIN = 1e-5, 1e-3


class Prediction(NamedTuple):
    """A noisy image taken apart, with the network's learned variance if it has one."""

    data: Batched
    noise: Batched
    variance: Batched | None = None


@dataclasses.dataclass(frozen=True)
class Process:
    """How images are noised, and what the network is shown and predicts.

    Attributes:
        velocity_floor: Below this time, velocities shrink in proportion to it. JiT divides by
            max(t, 0.05) in place of t (arXiv 2511.13720), in its loss and its sampler both.
    """

    path: Path = LinearPath()
    parameterization: Parameterization = Velocity()
    clock: Clock = LinearClock()
    velocity_floor: float = 0.0

    def noised(self, data: Batched, noise: Batched, t: Times) -> Batched:
        alpha, sigma = self.path.scales(per_example(t, data))
        return alpha * data + sigma * noise

    def target(self, data: Batched, noise: Batched, t: Times) -> Batched:
        p, q = self.parameterization.coefficients(self.path, per_example(t, data))
        return p * data + q * noise

    def velocity(self, prediction: Prediction, t: Times) -> Batched:
        t = per_example(t, prediction.data)
        alpha_rate, sigma_rate = self.path.rates(t)
        exact = alpha_rate * prediction.data + sigma_rate * prediction.noise
        return exact * jnp.minimum(t / self.velocity_floor, 1) if self.velocity_floor else exact

    def call(
        self,
        network: Network,
        x: Batched,
        t: Times,
        labels: Labels,
        end: Times | None = None,
    ) -> Output:
        """Calls the network in its own units. Few-step models are told the `end` of their step."""
        t = jnp.broadcast_to(t, x.shape[:1])
        scaled = x * per_example(self.parameterization.input_scale(self.path, t), x)
        span = None if end is None else t - end
        return network(scaled, self.clock(self.path, t), labels, span)

    def separate(self, x: Batched, t: Times, output: Output) -> Prediction:
        """Solves x = α·x0 + σ·ε and y = p·x0 + q·ε for x0 and ε."""
        t = per_example(t, x)
        alpha, sigma = self.path.scales(t)
        p, q = self.parameterization.coefficients(self.path, t)
        determinant, y = alpha * q - sigma * p, output.prediction
        return Prediction(
            (q * x - sigma * y) / determinant, (alpha * y - p * x) / determinant, output.variance
        )

    @functools.cached_property
    def time_range(self) -> tuple[float, float]:
        """The times at which the network can be called and its output turned into a velocity."""
        end = self.path.end
        with jax.ensure_compile_time_eval():
            at_data, at_noise = jax.jit(self._is_regular)(jnp.array([0.0, end])).tolist()
        return (
            0.0 if at_data else end * _DATA_MARGIN,
            end if at_noise else end * (1 - _NOISE_MARGIN),
        )

    def _is_regular(self, t: PerExample) -> Bool[Array, " batch"]:
        probe = jnp.ones_like(t)
        velocity = self.velocity(self.separate(probe, t, Output(probe / 2)), t)
        return jnp.isfinite(velocity) & jnp.isfinite(self.clock(self.path, t))
