"""The Stable Diffusion autoencoder as a codec, read from a diffusers folder or hub name."""

import dataclasses
import functools
import pathlib
from typing import Any, ClassVar

import jax
import numpy as np
from etils import epath

from diffuse import files
from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.pretrained import diffusers_files, frozen, hub, vae_network
from diffuse.pretrained.vae_network import Config, Tensors
from diffuse.trees import Json

# Knowing these two lets the ImageNet configs be checked, and latents be sampled, offline.
_WELL_KNOWN = ("stabilityai/sd-vae-ft-ema", "stabilityai/sd-vae-ft-mse")
_WELL_KNOWN_CONFIG = Config(block_out_channels=(128, 256, 512, 512), layers_per_block=2)


@dataclasses.dataclass(frozen=True)
class StableDiffusionVAE:
    """Any `AutoencoderKL` of diffusers. Its scale and shift come from its own config.

    The weights load on first use. Call `encode` and `decode` outside `jax.jit`, which would make
    them constants.

    Attributes:
        source: A folder or hub name: of the autoencoder, or of a pipeline that has it in `vae/`.
    """

    CLASS_NAME: ClassVar[str] = "AutoencoderKL"

    source: str = "stabilityai/sd-vae-ft-ema"

    def latent_shape(self, image_shape: Shape) -> Shape:
        height, width, channels = image_shape
        config = self._config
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
        _, height, width, channels = images.shape
        self.latent_shape((height, width, channels))
        return self._encoded(self._weights.beside(images), images)

    def normalise(self, latents: jax.Array) -> jax.Array:
        shift, scale = self._shift_and_scale()
        return (latents.astype(np.float32) - shift) * scale

    def decode(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] != self._config.latent_channels:
            raise UserError(
                f"The autoencoder {self.source} has {self._config.latent_channels} latent "
                f"channels, and the model has {x.shape[-1]}. Use the one it was trained with."
            )
        shift, scale = self._shift_and_scale()
        return self._decoded(self._weights.beside(x), x / scale + shift)

    def check(self) -> None:
        """Reads the config now, so that a wrong source is reported before any work."""
        _ = self._config

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder so that it can serve as the source."""
        (folder / "config.json").write_bytes(self.config_path.read_bytes())
        diffusers_files.write(folder, self._stored_tensors()[1])

    @property
    def config_path(self) -> pathlib.Path:
        folder, subfolder = self._place
        return folder / subfolder / "config.json"

    @property
    def stored_class(self) -> object:
        """The class that the source's config names."""
        if self._is_well_known:
            return self.CLASS_NAME
        stored = files.read_json(self.config_path)
        return stored.get("_class_name") if isinstance(stored, dict) else None

    @property
    def _is_well_known(self) -> bool:
        return self.source in _WELL_KNOWN and not pathlib.Path(self.source).exists()

    @property
    def reduction(self) -> int:
        """Pixels to a latent, along each side."""
        return self._config.reduction

    @property
    def is_only_scaled(self) -> bool:
        """Whether `scaling_factor` is all that normalises its latents."""
        shift, scale = self._shift_and_scale()
        return not shift.any() and np.allclose(scale, self._config.scaling_factor)

    def _encoded(self, tensors: Tensors, images: Any) -> tuple[jax.Array, jax.Array | None]:
        return vae_network.encode(self._config, tensors, images)

    def _decoded(self, tensors: Tensors, latents: jax.Array) -> jax.Array:
        return vae_network.decode(self._config, tensors, latents)

    def _stored_tensors(self) -> tuple[epath.PathLike, dict[str, np.ndarray]]:
        """Returns where the weights are, and their tensors under diffusers' names."""
        return self.config_path.parent, diffusers_files.read(self.source, self._place[1])

    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        config = self._config
        mean, deviation = (np.array(x, "f4") for x in (config.latents_mean, config.latents_std))
        return mean + config.shift_factor, config.scaling_factor / deviation

    @functools.cached_property
    def _place(self) -> tuple[pathlib.Path, str]:
        folder = hub.locate(self.source, ["*config.json", "*.json"])
        for subfolder in ("vae/", "vqvae/", ""):
            if (folder / subfolder / "config.json").is_file():
                return folder, subfolder
        raise UserError(
            f"{self.source} has no config.json or vae/config.json. Give an autoencoder in the "
            f"diffusers layout, such as {_WELL_KNOWN[0]}."
        )

    @functools.cached_property
    def _config(self) -> Config:
        if self._is_well_known:
            return _WELL_KNOWN_CONFIG
        return read_config(self.config_path, self.CLASS_NAME)

    @functools.cached_property
    def _weights(self) -> frozen.Weights:
        config, (path, stored) = self._config, self._stored_tensors()
        tensors = vae_network.arrange(stored)
        probe = np.zeros((1, config.reduction, config.reduction, config.in_channels), np.uint8)
        try:
            mean, _ = jax.eval_shape(self._encoded, tensors, probe)
            jax.eval_shape(self._decoded, tensors, mean)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "the sizes differ"
            raise UserError(
                f"{path} does not match its config.json: {cause}. Copy both from one model."
            ) from error
        return frozen.Weights(tensors)

    def __reduce__(self) -> tuple[object, ...]:
        # Data workers receive the description, not the loaded weights.
        return type(self), (self.source,)


def read_config(path: pathlib.Path, class_name: str) -> Config:
    stored = files.read_json(path)
    kind = stored.get("_class_name") if isinstance(stored, dict) else None
    if kind not in (class_name, f"Flax{class_name}"):
        raise UserError(
            f"{path} describes {kind or 'something else'}, not diffusers' {class_name}. "
            f"Give a Stable Diffusion autoencoder, such as {_WELL_KNOWN[0]}."
        )
    blocks = {*stored.get("down_block_types", ()), *stored.get("up_block_types", ())}
    unusual = blocks - {*vae_network.PLAIN_BLOCKS, *vae_network.ATTENDING_BLOCKS}
    unusual |= {stored.get("act_fn", "silu")} - {"silu", "swish"}
    unusual |= {stored.get("norm_type", "group")} - {"group"}
    if unusual:
        raise UserError(
            f"{path} asks for {', '.join(sorted(unusual))}. Only the blocks and the activation of "
            "Stable Diffusion's own autoencoder, and those blocks with attention, are supported."
        )
    given = {field.name: stored.get(field.name) for field in dataclasses.fields(Config)}
    values: Json = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in given.items()
        if value is not None
    }
    return Config(**values)
