"""A KL autoencoder for examples with any number of sides, and a discriminator of pictures."""

import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from diffuse.errors import UserError
from diffuse.nn.embeddings import patch_grid, patchify, unpatchify
from diffuse.nn.layers import NHWC, Linear, compute_dtype, conv2d
from diffuse.nn.protocol import Traits

_Values = Float[Array, "batch ... _"]
_Latents = Float[Array, "batch *grid _"]
_Shape = tuple[int, ...]
_ZEROS = nn.initializers.zeros
# Noise of std 1 would drown the latents for the first few hundred updates.
_FIRST_LOG_STD = -4.0


class Autoencoder(nn.Module):
    """Maps each patch of an example to a Gaussian latent (arXiv 1312.6114), and latents back.

    Patches become channels at once, so all the work is at a low resolution. Only the blocks'
    branches are normalised, so values keep their size on a linear path from input to output.

    Attributes:
        reduction: The values to a latent along each side, or a number for each side. A side that
            it does not divide is padded. Points have no sides, and ignore it.
        widths: The features of each level. The last works on the latents' grid, and each earlier
            one on a grid twice as fine.
        depth: The blocks of each level, in the encoder and again in the decoder.
        positions: Learns a vector for each place, for data on a fixed grid, such as a map.
        dtype: float32 or bfloat16, for the blocks. By default, bfloat16 on an accelerator.
        takes_gaps: Whether the encoder is told where values are missing. The trainer sets it.
    """

    reduction: int | tuple[int, ...] = 4
    latent_channels: int = 4
    widths: tuple[int, ...] = (64,)
    depth: int = 3
    positions: bool = False
    dtype: str | None = None
    takes_gaps: bool = False

    def setup(self) -> None:
        self.encoder = _Encoder(
            self.widths, self.depth, self.positions, self.dtype, self.latent_channels
        )
        self.decoder = _Decoder(self.widths, self.depth, self.positions, self.dtype)

    def __call__(self, x: _Values) -> _Values:
        return self.decode(self.encode(x)[0], x.shape[1:])

    def encode(self, x: _Values) -> tuple[_Latents, _Latents]:
        """Returns the mean and the log std. NaN is missing, and so is an empty patch's mean."""
        gaps = jnp.isnan(x)
        x = jnp.where(gaps, 0, x)
        x = jnp.concatenate([x, gaps], axis=-1) if self.takes_gaps else x
        mean, log_std = self.encoder(x, self._strides(x.ndim - 2))
        return jnp.where(self.cells(~gaps), mean, jnp.nan), log_std

    def decode(self, latents: _Latents, shape: _Shape) -> _Values:
        """Returns examples of that shape. A missing latent counts as 0."""
        latents = jnp.where(jnp.isnan(latents), 0, latents)
        return self.decoder(latents, self._strides(len(shape) - 1), shape)

    @nn.nowrap
    def cells(self, marks: Bool[Array, "batch *sides channels"]) -> Bool[Array, "batch *grid 1"]:
        """Marks each latent whose patch holds a marked value."""
        return patchify(marks, self._patch(marks.ndim - 2)).any(axis=-1, keepdims=True)

    @nn.nowrap
    def shifted(self, x: _Values, key: jax.Array) -> _Values:
        """Moves a batch by less than a patch, and mirrors its edge into the room that this leaves.

        The patches are then new ones, and a small data set is not learnt by heart. With
        `positions` the grid is fixed, so nothing moves.
        """
        if self.positions:
            return x
        reach = np.array([1, *self._patch(x.ndim - 2), 1])
        padded = jnp.pad(x, [(size - 1, 0) for size in reach], "symmetric")
        return jax.lax.dynamic_slice(
            padded, jax.random.randint(key, reach.shape, 0, reach), x.shape
        )

    @nn.nowrap
    def latent_shape(self, shape: _Shape) -> _Shape:
        return *patch_grid(shape[:-1], self._patch(len(shape) - 1)), self.latent_channels

    @nn.nowrap
    def traits(self) -> Traits:
        return Traits(frozenset({"places", "latents", "final"}))

    @nn.nowrap
    def _patch(self, rank: int) -> _Shape:
        given = self.reduction
        patch = tuple(given) if isinstance(given, Sequence) else (given,) * rank
        sizes = *patch, *self.widths, self.latent_channels
        if not self.widths or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise UserError(
                f"The autoencoder's reduction ({given}), latent channels ({self.latent_channels}) "
                f"and widths {self.widths} must be whole numbers of at least 1."
            )
        if len(patch) != rank:
            raise UserError(
                f"The reduction {given} is for {len(patch)} sides, and the examples have {rank}. "
                "Give one number, or one for each side."
            )
        return patch

    @nn.nowrap
    def _strides(self, rank: int) -> list[_Shape]:
        """Each level but the first halves the sides that it can. The first takes the rest."""
        rest, strides = self._patch(rank), list[_Shape]()
        for _ in self.widths[1:]:
            strides.insert(0, tuple(2 - size % 2 for size in rest))
            rest = tuple(size // stride for size, stride in zip(rest, strides[0], strict=True))
        return [rest, *strides]


class _Levels(nn.Module):
    widths: tuple[int, ...]
    depth: int
    positions: bool
    dtype: str | None

    @nn.nowrap
    def blocks(self, x: _Values, level: int) -> _Values:
        """Each mixes a cell with its neighbours, and adds a SwiGLU of that.

        The stream stays in float32: 16 bits would limit how well an example comes back.
        """
        width = x.shape[-1]
        if self.positions and level == len(self.widths) - 1:
            x += self.param("places", _ZEROS, x.shape[1:])
        for index in range(self.depth):
            around = _neighbours(_limited(x).astype(compute_dtype(self.dtype)), corners=False)
            mixed = _limited(Linear(width, name=f"mix_{level}_{index}")(around))
            gate, value = jnp.split(Linear(4 * width, name=f"in_{level}_{index}")(mixed), 2, -1)
            x += Linear(width, _ZEROS, name=f"out_{level}_{index}")(nn.silu(gate) * value)
        return x


class _Encoder(_Levels):
    latent_channels: int

    @nn.compact
    def __call__(self, x: _Values, strides: Sequence[_Shape]) -> tuple[_Latents, _Latents]:
        for level, (width, stride) in enumerate(zip(self.widths, strides, strict=True)):
            x = self.blocks(Linear(width, name=f"down_{level}")(patchify(x, stride)), level)
        x = Linear(2 * self.latent_channels, name="latents")(x)
        x += Linear(x.shape[-1], _ZEROS, name="final")(_neighbours(x, corners=True))
        mean, log_std = jnp.split(x, 2, axis=-1)
        return mean, jnp.clip(log_std / 4 + _FIRST_LOG_STD, -15, 5)


class _Decoder(_Levels):
    @nn.compact
    def __call__(self, x: _Latents, strides: Sequence[_Shape], shape: _Shape) -> _Values:
        sides = list(itertools.accumulate(strides, patch_grid, initial=shape[:-1]))
        x = Linear(self.widths[-1], name="latents")(_neighbours(x, corners=True))
        for level, features in reversed(list(enumerate((shape[-1], *self.widths[:-1])))):
            size = features * int(np.prod(strides[level]))
            up = Linear(size, name=f"up_{level}") if level else Linear(size, _ZEROS, name="final")
            x = unpatchify(up(self.blocks(x, level)), strides[level], sides[level])
        return x


def _limited(x: _Values) -> _Values:
    """An RMS norm that leaves small features as they are, so a block still sees their size."""
    return x * jax.lax.rsqrt(1 + jnp.mean(x * x, axis=-1, keepdims=True))


def _neighbours(x: _Values, *, corners: bool) -> _Values:
    """Puts each cell's neighbours beside its features, so that a dense layer is a convolution.

    Without the corners, a volume's cell has 7 in place of 27. A side of one cell has none.
    """
    sides = x.shape[1:-1]
    padded = jnp.pad(x, [(0, 0), *[(1, 1)] * len(sides), (0, 0)])
    shifts = itertools.product(*(range(3) if side > 1 else (1,) for side in sides))
    windows = [
        padded[:, *(slice(start, start + side) for start, side in zip(shift, sides, strict=True))]
        for shift in shifts
        if corners or shift.count(1) >= len(sides) - 1
    ]
    return jnp.concatenate(windows, axis=-1)


class PatchDiscriminator(nn.Module):
    """Scores overlapping patches of pictures: above 0 if they look real (arXiv 1611.07004).

    It has no norm, whose gradient would be huge on the flat grey that a new decoder gives.
    """

    widths: tuple[int, ...] = (32, 64, 128)

    @nn.compact
    def __call__(self, x: NHWC) -> Float[Array, "batch rows columns 1"]:
        for level, width in enumerate(self.widths):
            x = conv2d(width, 3, 2, name=f"down_{level}" if level else "patches")(x)
            x = nn.leaky_relu(x, 0.2)
        return conv2d(1, 3, name="final")(x)
