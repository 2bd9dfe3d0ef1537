"""Processes: how data is corrupted, and what a network predicts of it."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from diffuse.diffusion.network import (
    Batched,
    Labels,
    Network,
    Output,
    PerExample,
    Times,
    Widened,
    per_example,
)
from diffuse.diffusion.parameterizations import Clock, LinearClock, Parameterization, Velocity
from diffuse.diffusion.paths import LinearPath, Path
from diffuse.errors import UserError

# How far to stay from a singular end, as a fraction of the path's length. They are SiT's margins.
_DATA_MARGIN, _NOISE_MARGIN = 1e-5, 1e-3
_GAUSSIAN_ONLY = (
    "path",
    "parameterization",
    "clock",
    "noised",
    "target",
    "velocity",
    "call",
    "separate",
    "with_data",
)


class Prediction(NamedTuple):
    """What a denoiser gives.

    Attributes:
        data: The predicted data, or the logits of it. Guidance extrapolates this and `noise`.
        noise: The predicted noise, where the process has any.
        variance: The network's learned variance, if it has one.
        auxiliary: The `Prediction` of the network's auxiliary head, if it has one.
    """

    data: Widened
    noise: Any = None
    variance: Batched | None = None
    auxiliary: Any = None


class _NotGaussianError(UserError, AttributeError):
    pass


class CorruptionProcess(Protocol):
    """A frozen dataclass of JSON-friendly fields. Subclass it to inherit the defaults.

    Timesteps run from 0, the data, to the end of `time_range`. `Process` is the Gaussian one. Any
    other needs an objective and a solver of its own. With a method `bound`, as `Masking` has,
    it has a likelihood too.
    """

    @property
    def time_range(self) -> tuple[float, float]:
        """The timesteps at which the network can be called."""
        return 0.0, 1.0

    @property
    def is_absorbing(self) -> bool:
        """Whether a value that is visible in a sample stays. An edit then starts with those kept.

        Such a process has `time_at`, which gives the timestep for an edit's strength.
        """
        return False

    def for_vocabulary(self, size: int) -> Self:
        """Returns the process for data of that many symbols, or with 0 for continuous data."""
        if size:
            raise UserError(
                f"The process {type(self).__name__} is for continuous data, and these examples "
                "are tokens. Use --cfg=tokens, whose process is diffusion.Masking."
            )
        return self

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Batched:
        """Samples the random numbers that `corrupt`, `prior` and each solver step are given."""
        return jax.random.normal(key, shape)

    def corrupt(self, data: Batched, noise: Batched, t: Times) -> Batched:
        """Returns the data as it is at timestep `t`."""

    def prior(self, noise: Batched, t: Times) -> Batched:
        """Returns what sampling starts from, at the noisiest timestep `t`."""

    def predict(
        self, network: Network, x: Batched, t: Times, labels: Labels, end: Times | None = None
    ) -> Prediction:
        """Calls the network. Few-step models are also given the `end` of their step."""

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the network's prediction for an input of this shape."""
        return shape

    def __getattr__(self, name: str) -> Any:
        if name not in _GAUSSIAN_ONLY:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        raise _NotGaussianError(
            f"{type(self).__name__} is not Gaussian, and has no `{name}`, which this objective, "
            "solver or grid needs. Use those that are made for this process."
        )


@dataclasses.dataclass(frozen=True)
class Process(CorruptionProcess):
    """Gaussian noise along a path, and what the network is fed and predicts.

    Attributes:
        velocity_floor: Below this time, velocities shrink in proportion to it. JiT divides by
            max(t, 0.05) in place of t (arXiv 2511.13720), in its loss and its sampler both.
    """

    path: Path = LinearPath()
    parameterization: Parameterization = Velocity()
    clock: Clock = LinearClock()
    velocity_floor: float = 0.0

    def corrupt(self, data: Batched, noise: Batched, t: Times) -> Batched:
        return self.noised(data, noise, t)

    def prior(self, noise: Batched, t: Times) -> Batched:
        return noise * self.path.start_deviation(t)

    def predict(
        self, network: Network, x: Batched, t: Times, labels: Labels, end: Times | None = None
    ) -> Prediction:
        output = self.call(network, x, t, labels, end)
        auxiliary = (
            None if output.auxiliary is None else self.separate(x, t, Output(output.auxiliary))
        )
        return self.separate(x, t, output)._replace(auxiliary=auxiliary)

    def with_data(self, prediction: Prediction, x: Batched, t: Times, data: Batched) -> Prediction:
        """Returns the prediction with other data, and the noise that then adds up to `x`."""
        alpha, sigma = self.path.scales(per_example(t, x))
        # With no noise left, x says nothing of it, and the network's own estimate stands.
        noise = jnp.where(sigma > 0, (x - alpha * data) / sigma, prediction.noise)
        return prediction._replace(data=data, noise=noise)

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
        """Calls the network in its own units. Few-step models are given the `end` of their step."""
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


def gaussian(process: CorruptionProcess, use: str = "This") -> Process:
    """Returns the process, or refuses that use of one that is not Gaussian."""
    if not hasattr(process, "path"):
        raise UserError(
            f"{use} has no meaning for this model: its process {type(process).__name__} is not "
            "Gaussian. Use a model with diffusion.Process."
        )
    return cast(Process, process)
