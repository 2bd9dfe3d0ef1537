"""A small convolutional denoiser for fields on one fixed grid."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffuse.diffusion.network import Batched, Labels, Output, PerExample
from diffuse.errors import UserError
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.layers import Linear, compute_dtype
from diffuse.nn.protocol import Traits

_Grid = Float[Array, "batch *sides channels"]
_ZEROS = nn.initializers.zeros
_FREQUENCIES, _BLURRED, _LARGEST_GAIN = 8, 8, 8.0


class ConvNet(nn.Module):
    """Residual convolutions at the grid's own resolution, with weights for each position.

    It sees only its neighbourhood and has no norms, so a short recording gives it many examples,
    and it can be linear. A linear shortcut leads from the conditions on the grid to the output.
    It expects a timestep of about 0 to 1.

    Attributes:
        width: Channels.
        dilations: Of each block's convolution. It also sees a blur of twice that std, without
            which the members of an ensemble would differ too little at large scales.
        position_features: Channels of the table that is learned for each cell.
        periodic: The axes of the grid that wrap round. The others repeat their edge.
        dropout: Fraction of a block's channels that are dropped while training.
        dtype: Precision of the blocks. Parameters and the shortcut are always float32.
    """

    width: int = 32
    dilations: Sequence[int] = (1, 2, 4, 1)
    position_features: int = 8
    periodic: Sequence[int] = ()
    dropout: float = 0.0
    num_classes: int = 0
    null_class: bool = False
    dtype: str | None = None

    @nn.compact
    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, *, train: bool = False
    ) -> Output:
        if x.ndim < 3 or min(self.width, *self.dilations, self.position_features) < 1:
            raise UserError(
                "A ConvNet takes examples on a grid, and needs sizes and dilations of 1 or more."
            )
        channels, dtype, grid = x.shape[-1], compute_dtype(self.dtype), range(1, x.ndim - 1)
        joined, classes, vector, context = Conditioning(self.width, name="conditions")(x, labels)
        if context is not None:
            raise UserError("A ConvNet has no attention, so it takes no text. Use a DiT or U-Net.")
        embedding = jnp.expand_dims(self._embedding(time, classes, vector), grid)
        table = (*x.shape[1:-1], self.position_features)
        positions = self.param("positions", nn.initializers.normal(0.1), table)
        inputs = jnp.concatenate([joined, jnp.broadcast_to(positions, (len(x), *table))], axis=-1)

        h = self._convolved(inputs.astype(dtype), self.width, 1, "stem")
        for index, dilation in enumerate(self.dilations):
            modulation = Linear(2 * self.width, _ZEROS, name=f"modulation_{index}")(embedding)
            scale, shift = jnp.split(modulation.astype(dtype), 2, axis=-1)
            y = self._convolved(h, self.width, dilation, f"conv_{index}")
            narrow = Linear(_BLURRED, name=f"narrow_{index}")(h)
            y += Linear(self.width, name=f"blurred_{index}")(self._blurred(narrow, 2 * dilation))
            y = nn.silu(y * (1 + scale) + shift)
            y = nn.Dropout(self.dropout, tuple(grid), deterministic=not train)(y)
            h += Linear(self.width, _ZEROS, name=f"out_{index}")(y)

        heads = Linear(3 * channels, _ZEROS, name="final")(h.astype(jnp.float32))
        heads += Linear(3 * channels, _ZEROS, name="gates")(embedding)
        rest, *gains = jnp.split(heads, 3, axis=-1)
        # For Gaussian data, the best output is the input and its mean, each times a gain.
        of_input, of_mean = (_LARGEST_GAIN * jnp.tanh(gain / 2) for gain in gains)
        mean = Linear(channels, _ZEROS, name="shortcut")(inputs[..., channels:])
        return Output(rest + of_input * x + (1 + of_mean) * mean, hidden=(h,))

    @nn.nowrap
    def traits(self) -> Traits:
        outer = {"label", "conditions", "time", "positions", "stem", "final", "gates", "shortcut"}
        outer |= {f"modulation_{index}" for index in range(len(self.dilations))}
        return Traits(frozenset(outer), takes_conditions=True)

    @nn.nowrap
    def _embedding(
        self, time: PerExample, classes: jax.Array, vector: jax.Array | None
    ) -> Float[Array, "batch width"]:
        angles = time[:, None] * jnp.geomspace(1.0, 30.0, _FREQUENCIES)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        features = Linear(self.width, name="time")(waves) + (0 if vector is None else vector)
        if self.num_classes:
            features += nn.Embed(self.num_classes + self.null_class, self.width, name="label")(
                classes
            )
        return nn.silu(Linear(self.width, name="embedding")(nn.silu(features)))

    @nn.nowrap
    def _blurred(self, h: _Grid, std: float) -> _Grid:
        for axis, side in enumerate(h.shape[1:-1]):
            apart = np.abs(np.arange(side)[:, None] - np.arange(side))
            apart = np.minimum(apart, side - apart) if axis in self.periodic else apart
            weights = np.exp(-0.5 * (apart / std) ** 2) * (apart <= 3 * std)
            matrix = jnp.asarray(weights / weights.sum(axis=0), h.dtype)
            h = jnp.moveaxis(jnp.tensordot(h, matrix, (axis + 1, 0)), -1, axis + 1)
        return h

    @nn.nowrap
    def _convolved(self, h: _Grid, features: int, dilation: int, name: str) -> jax.Array:
        rank = h.ndim - 2
        for axis in range(rank):
            margins = [(dilation * (each == axis + 1),) * 2 for each in range(h.ndim)]
            h = jnp.pad(h, margins, "wrap" if axis in self.periodic else "edge")
        options = {"padding": "VALID", "kernel_dilation": dilation, "dtype": h.dtype, "name": name}
        return nn.Conv(features, (3,) * rank, **options)(h)  # type: ignore[arg-type]
