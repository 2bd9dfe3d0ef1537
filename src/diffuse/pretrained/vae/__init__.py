"""diffusers' autoencoders as codecs, read from a folder or hub name."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.nn import mesh
from diffuse.pretrained import frozen_weights, hub, pinning
from diffuse.pretrained.frozen_weights import Files
from diffuse.pretrained.vae import autoencoder_kl
from diffuse.pretrained.vae.autoencoder_kl import ATTENDING_BLOCKS, Config
from diffuse.utils import files
from diffuse.utils.trees import Json

Reader = Callable[[Files], dict[str, np.ndarray]]
_Result = TypeVar("_Result")
_DEFAULT = "stabilityai/sd-vae-ft-ema"
# Knowing these two lets the ImageNet configs be checked, and models be imported, offline.
_WELL_KNOWN = {
    _DEFAULT: {
        "revision": "f04b2c4b98319346dad8c65879f680b1997b204a",
        "sha256": "cca67fc26dc02ed28e7043abbd4453322fc55507f79a34e347a31c942eedd31a",
    },
    "stabilityai/sd-vae-ft-mse": {
        "revision": "31f26fdeee1355a5c34592e401dd41e45d25a493",
        "sha256": "acf6289933e6686f9a4b50cc887f833bf53dc3ad4d6410546b30efdc17957769",
    },
}
# More would only fall out of a CPU's caches.
_PIXELS_AT_ONCE, _PIXELS_ON_A_CPU = 8 * 256**2, 256**2
_WELL_KNOWN_CONFIG = Config(block_out_channels=(128, 256, 512, 512), layers_per_block=2)


@dataclasses.dataclass(frozen=True)
class StableDiffusionVAE(pinning.Pinnable):
    """Any `AutoencoderKL` of diffusers. Its scale and shift come from its config.

    The weights load on first use. Call `encode` and `decode` outside `jax.jit`, which would make
    them constants.

    Attributes:
        source: A folder or hub name: of the autoencoder, or of a pipeline that has it in `vae/`.
        scaling_factor: In place of its config's.
    """

    CLASS_NAME: ClassVar[str] = autoencoder_kl.KL
    ROLE: ClassVar[str] = "autoencoder"

    source: str = _DEFAULT
    scaling_factor: float | None = dataclasses.field(default=None, kw_only=True)

    def latent_shape(self, image_shape: Shape) -> Shape:
        if len(image_shape) != 3:
            raise UserError(
                f"The autoencoder {self.source} takes images, and these examples have the shape "
                f"{tuple(image_shape)}. Leave out the codec."
            )
        (height, width, channels), config = image_shape, self.config
        if channels != config.in_channels:
            raise UserError(
                f"The autoencoder {self.source} takes {config.in_channels} channels, and the "
                f"images have {channels}. Prepare them with --channels={config.in_channels}."
            )
        if height % config.reduction or width % config.reduction:
            raise UserError(
                f"The autoencoder {self.source} needs sides that are multiples of "
                f"{config.reduction}, not {height}×{width}. Change the image size."
            )
        return height // config.reduction, width // config.reduction, config.latent_channels

    def encode(self, images: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        self.latent_shape(images.shape[1:])
        encode = functools.partial(autoencoder_kl.encode, self.config, self._weights.beside(images))
        return _in_parts(encode, images, images.shape[1] * images.shape[2])

    def normalise(self, latents: jax.Array) -> jax.Array:
        shift, scale = self._shift_and_scale()
        return (latents.astype(np.float32) - shift) * scale

    def decode(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] != self.config.latent_channels:
            raise UserError(
                f"The autoencoder {self.source} has {self.config.latent_channels} latent "
                f"channels, and the model has {x.shape[-1]}. Use the one it was trained with."
            )
        shift, scale = self._shift_and_scale()
        decode = functools.partial(autoencoder_kl.decode, self.config, self._weights.beside(x))
        pixels = x.shape[1] * x.shape[2] * self.config.reduction**2
        return _in_parts(decode, x / scale + shift, pixels)

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder in diffusers' layout, so that it can serve as the source."""
        files.write_json(folder / "config.json", self._config_of_copy())
        frozen_weights.write(folder / frozen_weights.DIFFUSERS_FILE, self._checked_tensors())

    def encoder_hash(self) -> str:
        """Of all that makes stored latents. They outlive a change of the decoder or the scale."""
        config = self.config
        return pinning.digest(
            self.CLASS_NAME,
            _digests(*self._files())[0],
            config.reduction,
            config.layers_per_block,
            config.norm_num_groups,
            config.mid_block_add_attention,
            config.use_quant_conv,
            _attending_levels(config.down_block_types),
        )

    @property
    def is_only_scaled(self) -> bool:
        """Whether `scaling_factor` is all that normalises its latents."""
        shift, scale = self._shift_and_scale()
        return not shift.any() and np.allclose(scale, self._scaling_factor)

    @functools.cached_property
    def config(self) -> Config:
        if _is_well_known(self.source):
            return _WELL_KNOWN_CONFIG
        return Config.read(self._config_path, self.CLASS_NAME)

    def _pin(self) -> Json:
        if _is_well_known(self.source) and not (self.revision or self.scaling_factor):
            return _WELL_KNOWN[self.source]
        return {"sha256": self._hash(), "revision": self._revision()}

    def _hash(self) -> str:
        config = self.config
        return pinning.digest(
            self.encoder_hash(),
            _digests(*self._files())[1],
            config.use_post_quant_conv,
            _attending_levels(config.up_block_types),
            [np.resize(x, config.latent_channels).tolist() for x in self._shift_and_scale()],
        )

    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        config = self.config
        mean, std = (np.array(x, "f4") for x in (config.latents_mean, config.latents_std))
        return mean + config.shift_factor, self._scaling_factor / std

    @property
    def _scaling_factor(self) -> float:
        return self.scaling_factor or self.config.scaling_factor

    def _config_of_copy(self) -> Json:
        scale = {"scaling_factor": self.scaling_factor} if self.scaling_factor else {}
        return files.read_json(self._config_path) | scale

    def _files(self) -> tuple[Files, Reader]:
        """Returns the weight files, and what reads them under diffusers' names."""
        weights = frozen_weights.of_diffusers(self.source, self._place[1], self._revision())
        return weights, frozen_weights.read_diffusers

    def _revision(self) -> str:
        return hub.revision_of(self.source, self._place[0])

    @property
    def _config_path(self) -> pathlib.Path:
        return pathlib.Path(*self._place, "config.json")

    @functools.cached_property
    def _place(self) -> tuple[pathlib.Path, str]:
        """The source's folder, and the autoencoder's subfolder."""
        places = [f"{subfolder}config.json" for subfolder in ("vae/", "vqvae/", "")]
        if not (name := hub.find(self.source, places, self.revision)):
            raise UserError(
                f"{self.source} has no config.json or vae/config.json. Give an autoencoder in the "
                f"diffusers layout, such as {_DEFAULT}."
            )
        return hub.locate(self.source, [name], self.revision), name.removesuffix("config.json")

    def _checked_tensors(self) -> dict[str, np.ndarray]:
        if self.sha256:
            self._check_hash(self._hash(), self.sha256, self.source)
        weights, read = self._files()
        return read(weights)

    @functools.cached_property
    def _weights(self) -> frozen_weights.Replicated:
        config, tensors = self.config, self._checked_tensors()
        try:
            return frozen_weights.Replicated(autoencoder_kl.arrange(config, tensors))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "the sizes differ"
            raise UserError(
                f"{self.source} does not match its config.json: {cause}. Copy both from one model."
            ) from error


@dataclasses.dataclass(frozen=True)
class VQAutoencoder(StableDiffusionVAE):
    """diffusers' `VQModel`. Its latents are continuous: only decoding rounds them to codes."""

    CLASS_NAME: ClassVar[str] = autoencoder_kl.VQ


def open_autoencoder(source: str) -> StableDiffusionVAE:
    """Returns the codec of the class that a diffusers folder or repository holds."""
    codec = StableDiffusionVAE(source)
    stored = None if _is_well_known(source) else files.read_json(codec._config_path)
    is_quantised = isinstance(stored, dict) and stored.get("_class_name") == autoencoder_kl.VQ
    return VQAutoencoder(source) if is_quantised else codec


def _in_parts(function: Callable[[jax.Array], _Result], x: jax.Array, pixels: int) -> _Result:
    """Gives each device a few images of that many pixels at once. A traced batch stays whole."""
    if isinstance(x, jax.core.Tracer):
        return function(x)
    x = jnp.asarray(x)
    most = max((_PIXELS_ON_A_CPU if mesh.is_one_cpu() else _PIXELS_AT_ONCE) // pixels, 1)
    if len(x) <= (size := most * len(x.sharding.device_set)):
        return function(x)
    parts = (jax.device_put(x[i : i + size], x.sharding) for i in range(0, len(x), size))
    results = [jax.block_until_ready(function(part)) for part in parts]
    return jax.tree.map(lambda *each: jnp.concatenate(each), *results)


def _is_well_known(source: str) -> bool:
    return source in _WELL_KNOWN and not pathlib.Path(source).exists()


@functools.lru_cache(maxsize=8)
def _digests(weights: Files, read: Reader) -> tuple[str, str]:
    """Of the encoder's tensors, and of the others."""
    tensors = read(weights)
    names = [name for name in tensors if name.startswith(("encoder.", "quant_conv."))]
    encoder = {name: tensors.pop(name) for name in names}
    return pinning.digest_tensors(encoder), pinning.digest_tensors(tensors)


def _attending_levels(block_types: tuple[str, ...]) -> list[int]:
    return [level for level, kind in enumerate(block_types) if kind in ATTENDING_BLOCKS]
