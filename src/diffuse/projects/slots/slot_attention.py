"""Slot Attention (arXiv 2006.15055), and its invariant forms (arXiv 2302.04973)."""

import math
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from diffuse.errors import UserError, suggest
from diffuse.nn.layers import Linear

INVARIANCES = ("none", "translation", "scale", "rotation")
"""Each includes those before it. The paper calls them SA, ISA-T, ISA-TS and ISA-TSR."""
_SCALES = 0.001, 2.0
_EPSILON, _NORM_EPSILON = 1e-8, 1e-6

Slots = Float[Array, "batch slots features"]
Coordinates = Float[Array, "cells 2"]
"""The (y, x) of each cell."""
PerCell = Float[Array, "#batch #slots cells"]


def coordinates(height: int, width: int) -> Float[Array, "{height}*{width} 2"]:
    """Returns the (y, x) of each cell, row by row, from -1 to 1 inclusive."""
    axes = jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width)
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)


class Frames(NamedTuple):
    """Each slot's frame of reference. A part that the slots are not invariant to is `None`.

    Attributes:
        position: As (y, x).
        scale: The std along the frame's y and x.
        angle: From the image's x axis towards its y axis, within ±45°.
    """

    position: Float[Array, "batch slots 2"] | None = None
    scale: Float[Array, "batch slots 2"] | None = None
    angle: Float[Array, "batch slots"] | None = None

    @classmethod
    def random(cls, key: PRNGKeyArray, shape: tuple[int, int], invariance: str) -> Self:
        keys = jax.random.split(key, 3)
        parts = (
            jax.random.uniform(keys[0], (*shape, 2), minval=-1, maxval=1),
            jnp.clip(0.1 + 0.1 * jax.random.normal(keys[1], (*shape, 2)), *_SCALES),
            jax.random.uniform(keys[2], shape, minval=-math.pi / 4, maxval=math.pi / 4),
        )
        return cls(*parts[: INVARIANCES.index(invariance)])

    def relative(self, grid: Coordinates) -> tuple[PerCell, PerCell]:
        """Returns the y and x of each cell in each frame."""
        y, x = self._rotated(grid)
        if self.scale is None:
            return y, x
        return y / (5 * self.scale[..., :1]), x / (5 * self.scale[..., 1:])

    def fitted(self, weights: PerCell, grid: Coordinates) -> "Frames":
        """Returns the frames of weights that sum to 1 over the cells, as in Algorithm 1."""
        if self.position is None:
            return self
        frames = Frames(weights @ grid)
        if self.angle is not None:
            frames = frames._replace(angle=_principal_angle(weights, *frames._rotated(grid)))
        if self.scale is not None:
            variances = [((weights + _EPSILON) * a**2).sum(-1) for a in frames._rotated(grid)]
            # Clipping before the root keeps its slope finite.
            clipped = jnp.clip(jnp.stack(variances, axis=-1), _SCALES[0] ** 2, _SCALES[1] ** 2)
            frames = frames._replace(scale=jnp.sqrt(clipped))
        return frames

    def _rotated(self, grid: Coordinates) -> tuple[PerCell, PerCell]:
        y, x = grid[None, None, :, 0], grid[None, None, :, 1]
        if self.position is not None:
            y, x = y - self.position[..., :1], x - self.position[..., 1:]
        if self.angle is None:
            return y, x
        cos, sin = jnp.cos(self.angle)[..., None], jnp.sin(self.angle)[..., None]
        return cos * y - sin * x, cos * x + sin * y


def _principal_angle(weights: PerCell, y: PerCell, x: PerCell) -> Float[Array, "batch slots"]:
    """½·arctan(2·Cxy/(Cxx − Cyy)), written to have a finite slope at every covariance."""
    mixed, difference = (weights * x * y).sum(-1), (weights * (x * x - y * y)).sum(-1)
    is_aligned = jnp.abs(mixed) < 1e-6
    rise = jnp.where(is_aligned, 0, 2 * jnp.where(difference < 0, -mixed, mixed))
    return jnp.arctan2(rise, jnp.where(is_aligned, 1, jnp.abs(difference))) / 2


class SlotAttention(nn.Module):
    """Lets a few slots compete for the cells of a feature map: Algorithm 1 of each paper.

    Attributes:
        hidden: The width inside the slots' MLP, and inside the MLP that adds positions.
        invariance: `none`, `translation`, `scale` or `rotation`. Each includes those before it.
        sample_slots: Samples the initial slots from one learned Gaussian, as the original does.
            Otherwise each is learned.
    """

    num_slots: int = 4
    width: int = 64
    hidden: int = 128
    iterations: int = 3
    invariance: str = "translation"
    sample_slots: bool = False

    def __post_init__(self) -> None:
        if self.invariance not in INVARIANCES:
            hint = suggest(str(self.invariance), INVARIANCES)
            raise UserError(f"Slots have no invariance {self.invariance!r}. {hint}")
        for name in ("num_slots", "width", "hidden", "iterations"):
            if getattr(self, name) < 1:
                raise UserError(f"Slot attention's {name} is {getattr(self, name)}. Use 1 or more.")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "batch cells channels"],
        grid: Coordinates,
        frames: Frames | None = None,
    ) -> tuple[Slots, Frames]:
        """Returns the slots and their frames. It uses the `slots` RNG stream.

        `frames` says where the slots start. By default they start at random.
        """
        shape = len(features), self.num_slots
        slots = self._initial_slots(shape)
        if frames is None:
            frames = Frames.random(self.make_rng("slots"), shape, self.invariance)
        is_plain = self.invariance == "none"
        if is_plain:
            ramps = jnp.concatenate([1 + grid, 1 - grid], axis=-1) / 2
            features += Linear(features.shape[-1], name="position")(ramps)
            features = _MLP(self.width, self.width, name="mix")(features)
        features = nn.LayerNorm(name="input_norm")(features)
        keys = nn.Dense(self.width, use_bias=False, name="key")(features)
        values = nn.Dense(self.width, use_bias=False, name="value")(features)
        if not is_plain:
            placed = _PositionMLP(self.width, self.hidden, name="placed")
            bare_keys, bare_values = placed.prepare(keys), placed.prepare(values)
        norm, query = nn.LayerNorm(name="slot_norm"), nn.Dense(self.width, False, name="query")
        gru, mlp = nn.GRUCell(self.width, name="gru"), _MLP(self.hidden, self.width, name="mlp")

        def attend(slots: Slots, frames: Frames) -> PerCell:
            queries = query(norm(slots)) / math.sqrt(self.width)
            if is_plain:
                weights = nn.softmax(queries @ keys.swapaxes(1, 2), axis=1) + _EPSILON
                return weights / weights.sum(-1, keepdims=True)
            weights = nn.softmax(placed.dot(queries, bare_keys, *frames.relative(grid)), axis=1)
            return weights / (weights.sum(-1, keepdims=True) + _EPSILON)

        for _ in range(self.iterations):
            weights = attend(slots, frames)
            if is_plain:
                updates = weights @ values
            else:
                updates = placed.average(weights, bare_values, *frames.relative(grid))
            frames = frames.fitted(weights, grid)
            slots, _ = gru(slots, updates)
            slots += mlp(slots)
        return slots, frames if is_plain else frames.fitted(attend(slots, frames), grid)

    def _initial_slots(self, shape: tuple[int, int]) -> Slots:
        if not self.sample_slots:
            slots = self.param("slots", nn.initializers.normal(1), (self.num_slots, self.width))
            return jnp.broadcast_to(slots, (*shape, self.width))
        mean, log_std = (
            self.param(name, nn.initializers.xavier_uniform(), (1, self.width))
            for name in ("mean", "log_deviation")
        )
        noise = jax.random.normal(self.make_rng("slots"), (*shape, self.width))
        return mean + jnp.exp(log_std) * noise


class _MLP(nn.Module):
    hidden: int
    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "*leading inputs"]) -> Float[Array, "*leading {self.width}"]:
        x = Linear(self.hidden, name="up")(nn.LayerNorm(name="norm")(x))
        return Linear(self.width, name="down")(nn.relu(x))


_Prepared = tuple[
    Float[Array, "batch 1 cells hidden"],
    Float[Array, "batch 1 cells"],
    Float[Array, "batch 1 cells 2"],
]


class _PositionMLP(nn.Module):
    """ISA's key or value for each slot and cell: down(relu(up(norm(input + position(y, x))))).

    It gives that formula's result with no matmul for each pair of slot and cell. What
    comes before the ReLU is linear in the input and in (y, x), but for the norm's divisor, which
    is the root of a quadratic in (y, x). What comes after it moves past the sum that follows.
    """

    width: int
    hidden: int

    def setup(self) -> None:
        matrix, zeros = nn.initializers.lecun_normal(), nn.initializers.zeros
        position = self.param("position", matrix, (2, self.width))
        self.position = position - position.mean(-1, keepdims=True)
        self.position_bias = self.param("position_bias", zeros, (self.width,))
        # The norm has no gain or bias of its own, since `up` can take both in.
        self.up = self.param("up", matrix, (self.width, self.hidden))
        self.up_bias = self.param("up_bias", zeros, (self.hidden,))
        self.down = self.param("down", matrix, (self.hidden, self.width))
        self.down_bias = self.param("down_bias", zeros, (self.width,))

    def prepare(self, inputs: Float[Array, "batch cells features"]) -> _Prepared:
        """Does the work that is the same for every slot and every iteration."""
        inputs += self.position_bias
        inputs = (inputs - inputs.mean(-1, keepdims=True))[:, None]
        return inputs @ self.up, (inputs**2).sum(-1), inputs @ self.position.T

    def dot(self, queries: Slots, keys: _Prepared, y: PerCell, x: PerCell) -> PerCell:
        products = jnp.einsum("bsch,bsh->bsc", self._hidden(keys, y, x), queries @ self.down.T)
        return products + (queries @ self.down_bias)[..., None]

    def average(self, weights: PerCell, values: _Prepared, y: PerCell, x: PerCell) -> Slots:
        hidden = jnp.einsum("bsc,bsch->bsh", weights, self._hidden(values, y, x))
        return hidden @ self.down + weights.sum(-1, keepdims=True) * self.down_bias

    def _hidden(
        self, prepared: _Prepared, y: PerCell, x: PerCell
    ) -> Float[Array, "batch slots cells hidden"]:
        projected, square, along = prepared
        gram = self.position @ self.position.T
        square += y * (2 * along[..., 0] + gram[0, 0] * y + 2 * gram[0, 1] * x)
        square += x * (2 * along[..., 1] + gram[1, 1] * x)
        gain = jax.lax.rsqrt(jnp.maximum(square, 0) / self.width + _NORM_EPSILON)
        place = jnp.stack([gain * y, gain * x, jnp.ones_like(gain)], axis=-1)
        matrix = jnp.concatenate([self.position @ self.up, self.up_bias[None]])
        return nn.relu(gain[..., None] * projected + place @ matrix)
