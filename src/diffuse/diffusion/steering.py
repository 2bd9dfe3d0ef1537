"""Guidance towards a measurement or a reward, with no training.

Given x, the data has the mean x̂ and the covariance (σ/α)²·G. The gain G is α times the denoiser's
Jacobian, and rises from 0 at pure noise to 1 at the data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from diffuse.diffusion.guidance import ConditionalDenoiser
from diffuse.diffusion.network import Batched, Times, per_example
from diffuse.diffusion.process import Prediction, Process

Misfit = Callable[[Batched, PyTree], Float[Array, "batch values"]]
"""Maps data, and what was observed of it, to (predicted − observed)/noise. It is a pytree."""
_Linear = Callable[[Batched], Batched]
_Each = Float[Array, "batch ..."]
"""A number for each example, which broadcasts against the batch."""
_State = TypeVar("_State")

# The covariance is 0/0 at pure noise, and its inverse is infinite at the data. These bound σ/α.
_LEAST_RATIO, _GREATEST_RATIO = 1e-4, 100.0
# Residuals count as solved at this fraction of their start. Past the second, rounding takes over.
_TOLERANCE, _OPERATOR_TOLERANCE = 1e-2, 1e-5
# A reward's curvature is measured over a move of at most this, in the model's space.
_PROBE_LENGTH = 0.25


class Posterior(flax.struct.PyTreeNode):
    """Guidance given a measurement with Gaussian noise. Each subclass is one method.

    Attributes:
        observed: A row for each example. The sampler fills it in for each batch.
        operator_iterations: The most conjugate gradients in a solve that needs no network.
    """

    misfit: Misfit
    observed: PyTree = None
    operator_iterations: int = flax.struct.field(pytree_node=False, default=32)

    def __call__(self, denoise: ConditionalDenoiser, process: Process) -> ConditionalDenoiser:
        def guided(
            x: Batched, t: Times, labels: dict[str, Array], end: Times | None = None
        ) -> Prediction:
            found = _linearised(denoise, process, x, t, labels, end)
            data = found.prediction.data + self.correction(found, process, t)
            return process.with_data(found.prediction, x, t, data)

        return guided

    def correction(self, denoised: "_Denoised", process: Process, t: Times) -> Batched:
        """Returns what to add to the predicted data."""
        raise NotImplementedError

    def _normal_equations(self, data: Batched) -> tuple[_Linear, Batched]:
        """Returns AᵀA and Aᵀ(y − A·data), for the operator linearised at the data."""
        misfit, pull_back = jax.vjp(lambda x: self.misfit(x, self.observed), data)
        # Unlike `jax.jvp`, this also passes through an operator with a `custom_vjp`.
        (gradient,), push = jax.vjp(pull_back, misfit)
        return lambda x: pull_back(*push((x,)))[0], -gradient

    def _ridge(self, normal: _Linear, precision: Any, target: Batched) -> Batched:
        """Solves (AᵀA + precision)·x = target by conjugate gradients."""
        size = jnp.abs(target).max(axis=range(1, target.ndim), keepdims=True)
        target = _ratio(target, size)  # Its squares could overflow.

        def improve(_: Array, state: tuple[Batched, ...]) -> tuple[Batched, ...]:
            residual, x, direction = state
            effect, square = normal(direction) + precision * direction, _dot(residual, residual)
            length = _ratio(square, _dot(direction, effect))
            left = residual - length * effect
            return left, x + length * direction, left + _ratio(_dot(left, left), square) * direction

        start: tuple[Batched, ...] = target, jnp.zeros_like(target), target
        return size * _iterated(improve, start, self.operator_iterations, _OPERATOR_TOLERANCE)[1]


class MomentMatching(Posterior):
    """Gaussian regression with the denoiser's own covariance: MMPS, arXiv 2405.13712.

    The move G·p solves (AᵀA·G + α²/σ²)·p = Aᵀ(y − A·x̂). Conjugate residuals find it, with a
    backward pass each. They are preconditioned by the same equation for an isotropic covariance,
    which needs no network, and that also takes up whatever they leave.

    Attributes:
        iterations: The most backward passes in a step.
    """

    iterations: int = flax.struct.field(pytree_node=False, default=2)

    def correction(self, denoised: "_Denoised", process: Process, t: Times) -> Batched:
        normal, target = self._normal_equations(denoised.prediction.data)
        precision = denoised.ratio**-2

        def isotropic(x: Batched) -> Batched:
            return self._ridge(normal, precision + 1, x)

        # One conjugate gradient is no linear map, and would only rescale each vector.
        is_preconditioned = self.operator_iterations > 1
        precondition: _Linear = isotropic if is_preconditioned else lambda x: x

        def improve(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            residual, total, moves, effects = state
            move = denoised.gain(residual)
            effect = precondition(normal(move) + precision * residual)
            # The earlier effects are orthonormal, so this takes out what they have already done.
            overlaps = jax.vmap(_dot, (1, None), 1)(effects, effect)
            move, effect = move - (overlaps * moves).sum(1), effect - (overlaps * effects).sum(1)
            norm = jnp.sqrt(_dot(effect, effect))
            move, effect = _ratio(move, norm), _ratio(effect, norm)
            length = _dot(residual, effect)
            moves, effects = moves.at[:, index].set(move), effects.at[:, index].set(effect)
            return residual - length * effect, total + length * move, moves, effects

        history = jnp.zeros((len(target), self.iterations, *target.shape[1:]))
        start: tuple[Array, ...] = precondition(target), jnp.zeros_like(target), history, history
        residual, total, *_ = _iterated(improve, start, self.iterations, _TOLERANCE)
        return total + (residual if is_preconditioned else isotropic(residual))


class DiffPIR(Posterior):
    """Moves x̂ to the nearest data that fits (arXiv 2305.08995). `strength` is the paper's λ."""

    strength: float = 7.0

    def correction(self, denoised: "_Denoised", process: Process, t: Times) -> Batched:
        normal, target = self._normal_equations(denoised.prediction.data)
        return self._ridge(normal, self.strength / denoised.ratio**2, target)


class DPS(Posterior):
    """Subtracts strength·∇‖y − A·x̂‖ after each step (arXiv 2209.14687), where strength is ζ.

    It is given as the change of x̂ that has this effect on a step of DDPM.

    Attributes:
        noise_std: Of each measured value, in the units that the norm is taken in.
        times: The sampler's grid.
    """

    strength: float = 0.5
    noise_std: Any = 1.0
    times: Any = None

    def correction(self, denoised: "_Denoised", process: Process, t: Times) -> Batched:
        data = denoised.prediction.data
        errors, pull_back = jax.vjp(lambda x: self.misfit(x, self.observed) * self.noise_std, data)
        (slope,) = pull_back(_ratio(errors, jnp.sqrt(_dot(errors, errors))))
        end = jnp.where(self.times < jnp.min(t), self.times, 0).max()
        alpha, sigma = process.path.scales(per_example(t, data))
        end_alpha, end_sigma = process.path.scales(end)
        weight = end_alpha * (1 - _ratio(alpha * end_sigma, end_alpha * sigma) ** 2)
        return -self.strength * _ratio(denoised.gain(slope) / denoised.alpha, weight) * (sigma > 0)


class Reward(flax.struct.PyTreeNode):
    """Tilts towards p(x)·exp(scale·reward(x)), by adding the gradient of that at x̂ to the score.

    That is exact for Gaussian data and a linear reward. A concave one would overshoot its peak,
    so the move is shortened as by a Newton step along it.

    Attributes:
        reward: A pytree that maps a batch in the model's space to a number for each example.
    """

    reward: Callable[[Batched], Array]
    scale: float

    def __call__(self, denoise: ConditionalDenoiser, process: Process) -> ConditionalDenoiser:
        slope_at = jax.grad(lambda data: self.scale * self.reward(data).sum())

        def guided(
            x: Batched, t: Times, labels: dict[str, Array], end: Times | None = None
        ) -> Prediction:
            found = _linearised(denoise, process, x, t, labels, end)
            # A wrapper outside this one then needs no second derivative.
            data, gain = jax.lax.stop_gradient((found.prediction.data, found.gain))
            slope = slope_at(data)
            move = found.ratio**2 * gain(slope)
            longest = jnp.abs(move).max(axis=range(1, x.ndim), keepdims=True)
            near = _PROBE_LENGTH / jnp.maximum(longest, _PROBE_LENGTH)
            rise = jnp.abs(_dot(slope, move))
            bend = jnp.maximum(_dot(slope - slope_at(data + near * move), move) / near, 0)
            move *= _ratio(rise, rise + bend)
            return process.with_data(found.prediction, x, t, found.prediction.data + move)

        return guided


class _Denoised(NamedTuple):
    """A prediction, its gain as a pytree, and α and σ/α where that was taken."""

    prediction: Prediction
    gain: _Linear
    alpha: Array
    ratio: Array


def _linearised(
    denoise: ConditionalDenoiser,
    process: Process,
    x: Batched,
    t: Times,
    labels: dict[str, Array],
    end: Times | None,
) -> _Denoised:
    noisiest = process.path.time_at(jnp.asarray(_GREATEST_RATIO))
    time, end = jnp.minimum(t, noisiest), None if end is None else jnp.minimum(end, noisiest)
    alpha, sigma = process.path.scales(per_example(time, x))
    shrink = jnp.where(
        per_example(t > time, x), sigma / process.path.scales(per_example(t, x))[1], 1
    )

    def predict(x: Batched) -> tuple[Batched, Prediction]:
        prediction = denoise(x, time, labels, end)
        return prediction.data, prediction

    _, pull_back, prediction = jax.vjp(predict, shrink * x, has_aux=True)
    gain = jax.tree_util.Partial(lambda pull, alpha, v: alpha * pull(v)[0], pull_back, alpha)
    return _Denoised(prediction, gain, alpha, jnp.maximum(sigma / alpha, _LEAST_RATIO))


def _iterated(
    improve: Callable[[Array, _State], _State], start: _State, most: int, tolerance: float
) -> _State:
    """Improves each example until its residual, the state's first part, has shrunk that far."""

    def square(state: Any) -> Array:
        return _dot(state[0], state[0]).reshape(-1)

    def is_open(state: _State) -> Array:
        return square(state) > tolerance**2 * square(start)

    def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        index, state = carry

        def chosen(new: Array, old: Array) -> Array:
            """An example that is done stays as it is, so no other in its batch can change it."""
            return jnp.where(per_example(is_open(state), old), new, old)

        return index + 1, jax.tree.map(chosen, improve(index, state), state)

    def goes_on(carry: tuple[Array, _State]) -> Array:
        return (carry[0] < most) & is_open(carry[1]).any()

    return jax.lax.while_loop(goes_on, step, (jnp.asarray(0), start))[1]


def _dot(first: Array, second: Array) -> _Each:
    return jnp.sum(first * second, axis=range(1, first.ndim), keepdims=True)


def _ratio(value: Array, divisor: Array) -> Array:
    """For a divisor that is 0 only where the value is. NaN stays NaN."""
    return value / jnp.where(divisor == 0, 1, divisor)
