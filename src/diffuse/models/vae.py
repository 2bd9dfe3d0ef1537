"""A KL autoencoder that `tasks.Autoencoding` trained, as a codec."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import traverse_util

from diffuse import kinds
from diffuse.diffusion.codecs import Pixels, Shape, Standardised
from diffuse.errors import UserError
from diffuse.models import description, serialising
from diffuse.models.missing import MissingValues
from diffuse.models.trained_codec import TrainedCodec, read_with_statistics
from diffuse.nn.autoencoder import Autoencoder
from diffuse.pictures import Scale
from diffuse.pretrained import pinning
from diffuse.utils.trees import Json, Params

TASK = "autoencoding"
_RETRAIN = "or train an autoencoder on this data"


@dataclasses.dataclass(frozen=True)
class AutoencoderDescription:
    """The `model.json` of an autoencoder.

    Attributes:
        scaling: Maps the data's own values to those that the network sees, and back.
        missing: Set if its training data had NaN.
    """

    network: Autoencoder
    image_shape: Shape
    kind: kinds.Kind
    scaling: Pixels | Standardised
    missing: MissingValues | None

    @property
    def scale(self) -> Scale | None:
        """The statistics of float data's channels."""
        scaling = self.scaling
        return Scale(scaling.mean, scaling.std) if isinstance(scaling, Standardised) else None

    def init_params(self, key: jax.Array) -> Params:
        return self.network.init(key, np.zeros((1, *self.image_shape), np.float32))["params"]

    @property
    def never_observed(self) -> np.ndarray:
        return (self.missing or MissingValues()).never_observed(self.image_shape)

    @functools.cached_property
    def unused_latents(self) -> np.ndarray:
        """Marks the latents of the patches in which its training data never had a value."""
        with jax.ensure_compile_time_eval():
            return ~np.asarray(self.network.cells(jnp.asarray(~self.never_observed[None])))[0]

    def scaled(self, examples: Any) -> jax.Array:
        """Returns what the network sees. It knows nothing of a place that never had a value."""
        x = self.scaling.normalise(examples)
        return jnp.where(self.never_observed, jnp.nan, x) if self.missing else x

    def to_json(self) -> Json:
        return description.as_record(self, TASK)

    @classmethod
    def read(cls, folder: epath.Path, step: int | None = None) -> Self:
        record = description.read_record(folder, TASK, step)
        return cls(**description.built_fields(cls, record, folder))


def read_weights(folder: epath.Path, step: int | None = None, ema: str | None = None) -> Params:
    """Returns an autoencoder's weights and statistics, from its run folder or its export."""
    described = AutoencoderDescription.read(folder, step)
    channels = (described.network.latent_channels,)
    return read_with_statistics(folder, step, ema, described.init_params, channels)


@functools.partial(jax.jit, static_argnums=0)
def encode(model: AutoencoderDescription, params: Params, examples: Any) -> tuple[Any, Any]:
    """Maps the data's own values to the mean and the std of unscaled latents."""
    moments: Any = model.network.apply({"params": params}, model.scaled(examples), method="encode")
    return moments[0], jnp.exp(moments[1])


@functools.partial(jax.jit, static_argnums=0)
def decode(model: AutoencoderDescription, params: Params, latents: Any) -> jax.Array:
    """Maps unscaled latents to the data's own units, or to pixels in about [-1, 1]."""
    latents = jnp.where(model.unused_latents, 0, latents) if model.missing else latents
    x: Any = model.network.apply({"params": params}, latents, model.image_shape, method="decode")
    return model.scaling.decode(x)


@dataclasses.dataclass(frozen=True)
class VAE(TrainedCodec):
    """The codec of 8-bit data. Its latents are standardised in each channel.

    It takes examples of the shape that it was trained on.
    """

    ROLE: ClassVar[str] = "autoencoder"

    def latent_shape(self, image_shape: Shape) -> Shape:
        own = self._description.image_shape
        if tuple(image_shape) != own:
            trained, given = ("×".join(map(str, shape)) for shape in (own, image_shape))
            raise UserError(
                f"The autoencoder {self.source} is for {trained} examples, and these are {given}. "
                f"Read them at that size and with those channels, {_RETRAIN}."
            )
        return self._description.network.latent_shape(own)

    def encode(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        self.latent_shape(images.shape[1:])
        return encode(self._description, self._params.beside(images), images)

    def normalise(self, latents: jax.Array) -> jax.Array:
        mean, std = self._mean_and_std
        return (latents.astype(np.float32) - mean) / std

    def decode(self, x: jax.Array) -> jax.Array:
        (mean, std), model = self._mean_and_std, self._description
        return decode(model, self._params.beside(x), x * std + mean)

    def check_data(self, name: str, kind: kinds.Kind, has_missing: bool) -> None:
        own = self._description.kind
        names = own.channel_names, kind.channel_names
        if own.axes != kind.axes:
            cause = f"has the axes {', '.join(kind.axes)}, and not {', '.join(own.axes)}"
        elif all(names) and names[0] != names[1]:
            cause = f"has the channels {', '.join(names[1])}, and not {', '.join(names[0])}"
        elif (each := getattr(own, "normalised", False)) != getattr(kind, "normalised", False):
            cause = f"is read with normalise={not each}, and not {each}"
        elif has_missing and not self._description.missing:
            cause = "has missing values, and that had none"
        else:
            return
        raise UserError(
            f"{name} is unlike the data of the autoencoder {self.source}: it {cause}. Use data "
            f"like that, {_RETRAIN}."
        )

    def data_scale(self) -> Scale | None:
        return self._description.scale

    def never_observed(self) -> np.ndarray | None:
        model = self._description
        return model.never_observed if model.missing else None

    def unused_latents(self) -> np.ndarray:
        return self._description.unused_latents

    def cells(self, marks: np.ndarray) -> np.ndarray:
        return np.asarray(self._description.network.cells(jnp.asarray(marks)))

    def encoder_hash(self) -> str:
        """Of all that makes stored latents."""
        return self._hash(self._stored["params"]["encoder"])

    def _read(self) -> Params:
        return read_weights(self._folder, self._step)

    def _hash(self, stored: Params) -> str:
        model = self._description
        return pinning.digest(
            pinning.digest_tensors(traverse_util.flatten_dict(stored, sep=".")),
            model.network.reduction,
            model.image_shape,
            serialising.describe([model.scaling, model.missing]),
        )

    @functools.cached_property
    def _description(self) -> AutoencoderDescription:
        return AutoencoderDescription.read(self._folder, self._step)


@dataclasses.dataclass(frozen=True)
class FloatVAE(VAE):
    """The same for floats, which it encodes from the data's own units and decodes to them."""

    is_float = True


def open_vae(source: str) -> VAE:
    codec = VAE(source)
    return FloatVAE(source) if codec.data_scale() else codec
