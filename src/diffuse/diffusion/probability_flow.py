"""The log-density that the probability-flow ODE gives (arXiv 2011.13456, Section 4.3)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from diffuse.diffusion.guidance import Denoiser
from diffuse.diffusion.network import Batched, Count, PerExample, Scalar
from diffuse.diffusion.process import CorruptionProcess

# Of σ/α. The flow runs between these, or the nearest that the process allows.
_LEAST_NOISE, _MOST_NOISE = 1e-4, 1e3
# Steps in ln(σ/α) are shortest at this value, and lengthen beyond this distance from it.
_CENTRE, _REACH = -2.0, 3.0
# The classical Runge-Kutta method: how far into the step each stage looks, and its weight.
_STAGES = np.array([[0, 1 / 6], [1 / 2, 1 / 3], [1 / 2, 1 / 3], [1, 1 / 6]], np.float32)
_Flow = tuple[Batched, PerExample]
"""A batch and the log of its growth in volume, or the rates of those."""


def log_density(
    denoise: Denoiser,
    process: CorruptionProcess,
    data: Batched,
    grid: Float[Array, " times"],
    steps: Count,
    signs: Callable[[Integer[Array, ""]], Batched],
    observed: Bool[Array, "batch ..."] | bool = True,
) -> PerExample:
    """Carries `data` to noise, and returns its log-density in nats.

    Every path is the same flow of z = x/√(α² + σ²) along ln(σ/α), which is smooth at both ends.
    `grid` starts with the `log_ratios` of these steps. `signs(index)` gives fresh random ±1, for
    Hutchinson's estimate of each divergence. Only `observed` values count, and the denoiser must
    read no other.
    """

    def rates(z: Batched, log_ratio: Scalar, probe: Batched) -> _Flow:
        t = jnp.clip(process.path.time_at(jnp.exp(log_ratio)), *process.time_range)
        alpha, sigma = process.path.scales(t)
        norm = jnp.hypot(alpha, sigma)

        def slope(z: Batched) -> Batched:
            parts = denoise(norm * z, t)
            return alpha * sigma * (alpha * parts.noise - sigma * parts.data) / norm**3

        value, pull_back = jax.vjp(slope, z)
        return value, _total(probe * pull_back(probe)[0])

    def advance(index: Integer[Array, ""], flow: _Flow) -> _Flow:
        size = grid[index + 1] - grid[index]

        def stage(last: Batched, number: Integer[Array, ""]) -> tuple[Batched, _Flow]:
            ahead, weight = size * jnp.asarray(_STAGES)[number]
            probe = signs(len(_STAGES) * index + number) * observed
            slope, divergence = rates(flow[0] + ahead * last, grid[index] + ahead, probe)
            return slope, (weight * slope, weight * divergence)

        parts: _Flow = jax.lax.scan(stage, jnp.zeros_like(data), jnp.arange(len(_STAGES)))[1]
        return flow[0] + parts[0].sum(axis=0), flow[1] + parts[1].sum(axis=0)

    noise, growth = jax.lax.fori_loop(0, steps, advance, (data, jnp.zeros(len(data))))
    return growth - _total(jnp.where(observed, noise**2 + math.log(2 * math.pi), 0)) / 2


def log_ratios(process: CorruptionProcess, steps: int) -> Float[np.ndarray, " {steps}+1"]:
    """Returns the values of ln(σ/α) that the flow visits."""
    with jax.ensure_compile_time_eval():
        alpha, sigma = process.path.scales(jnp.asarray(process.time_range))
        ends = np.log(np.clip(sigma / alpha, _LEAST_NOISE, _MOST_NOISE))
    first, last = np.arcsinh((ends - _CENTRE) / _REACH)
    return _CENTRE + _REACH * np.sinh(np.linspace(first, last, steps + 1))


def _total(x: Batched) -> PerExample:
    return x.reshape(len(x), -1).sum(axis=1)
