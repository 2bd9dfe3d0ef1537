"""An autoencoder with slots for its bottleneck, which finds objects without labels."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.errors import UserError
from diffuse.nn.embeddings import unpatchify
from diffuse.nn.layers import NHWC, FeatureMap, Linear, conv2d
from diffuse.projects.slots.slot_attention import Frames, SlotAttention, Slots, coordinates


class Decomposition(NamedTuple):
    """Images as a mixture of slots.

    Attributes:
        reconstruction: In about [0, 1].
        masks: They sum to 1 over the slots.
    """

    reconstruction: NHWC
    masks: Float[Array, "batch slots height width"]
    slots: Slots
    frames: Frames


class ConvEncoder(nn.Module):
    """One convolution for each of `kernels` and `strides`, with ReLU between them."""

    width: int = 64
    kernels: tuple[int, ...] = (5, 5, 5, 5)
    strides: tuple[int, ...] = (1, 1, 1, 1)

    @nn.compact
    def __call__(self, x: NHWC) -> FeatureMap:
        is_odd = all(size > 0 and size % 2 for size in self.kernels)
        if len(self.kernels) != len(self.strides) or not is_odd or min(self.strides, default=0) < 1:
            raise UserError(
                f"The encoder has kernels {self.kernels} and strides {self.strides}. Give each "
                "layer an odd kernel size and a stride of at least 1."
            )
        for layer, (size, stride) in enumerate(zip(self.kernels, self.strides, strict=True)):
            x = conv2d(self.width, size, stride, name=f"conv_{layer}")(nn.relu(x) if layer else x)
        return x


class BroadcastDecoder(nn.Module):
    """Copies each slot over a grid, adds each cell's position in the slot's frame, and decodes it.

    Attributes:
        depth: Layers before the output, each with a ReLU.
        kernel: Their size. At 1, the decoder is an MLP on each cell.
        doublings: This many of the first layers are transposed convolutions of stride 2.
        patch: The side of the square of pixels that each cell of the last layer gives.
        position_gain: Multiplies the coordinates. A larger one learns sharp edges sooner.
    """

    width: int = 256
    depth: int = 6
    kernel: int = 1
    doublings: int = 0
    patch: int = 1
    position_gain: float = 1.0

    @nn.compact
    def __call__(
        self, slots: Slots, frames: Frames, shape: tuple[int, ...]
    ) -> Float[Array, "batch slots height width channels_and_mask"]:
        """Decodes each slot at the images' `shape`, with one more channel: the mask's logit."""
        height, width, channels = shape
        if self.patch < 1 or self.kernel % 2 == 0 or not 0 <= self.doublings <= self.depth:
            raise UserError(
                "The decoder needs a patch of at least 1, an odd kernel size, and no more "
                "doublings than layers."
            )
        cell = self.patch * 2**self.doublings
        if height % cell or width % cell:
            raise UserError(
                f"The decoder has cells of {cell} pixels, which do not tile {height}×{width}. "
                "Change aux.image_size, or the decoder's patch or doublings."
            )
        rows, columns = height // cell, width // cell
        position = self.position_gain * jnp.stack(frames.relative(coordinates(rows, columns)), -1)
        x = slots[:, :, None] + nn.Dense(slots.shape[-1], name="position")(position)
        x = x.reshape(-1, rows, columns, x.shape[-1])
        for layer in range(self.depth):
            name = f"conv_{layer}"
            if layer < self.doublings:
                x = nn.ConvTranspose(self.width, (self.kernel,) * 2, (2, 2), name=name)(x)
            else:
                x = conv2d(self.width, self.kernel, name=name)(x)
            x = nn.relu(x)
        x = Linear(self.patch**2 * (channels + 1), name="final")(x)
        x = unpatchify(x, (self.patch, self.patch), (height, width))
        return x.reshape(*slots.shape[:2], height, width, channels + 1)


class SlotAutoencoder(nn.Module):
    """Maps NHWC images in [0, 1] to their `Decomposition`. It uses the `slots` RNG stream."""

    encoder: nn.Module = ConvEncoder()
    attention: nn.Module = SlotAttention()
    decoder: nn.Module = BroadcastDecoder()

    def __call__(self, images: NHWC) -> Decomposition:
        features = self.encoder(images)
        batch, rows, columns, channels = features.shape
        cells = features.reshape(batch, -1, channels)
        slots, frames = self.attention(cells, coordinates(rows, columns))
        decoded = self.decoder(slots, frames, images.shape[1:])
        masks = nn.softmax(decoded[..., -1], axis=1)
        return Decomposition((masks[..., None] * decoded[..., :-1]).sum(1), masks, slots, frames)
