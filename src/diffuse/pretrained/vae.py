"""The Stable Diffusion autoencoder as a codec, read from a diffusers folder or hub name."""

import dataclasses
import functools
import pathlib

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from diffuse import files
from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.pretrained import frozen, hub, torch_file, vae_network
from diffuse.pretrained.vae_network import Config
from diffuse.trees import Json

# Knowing these two lets the ImageNet configs be checked, and latents be sampled, offline.
_WELL_KNOWN = ("stabilityai/sd-vae-ft-ema", "stabilityai/sd-vae-ft-mse")
_WELL_KNOWN_CONFIG = Config(block_out_channels=(128, 256, 512, 512), layers_per_block=2)
_WEIGHT_FILES = tuple(
    f"diffusion_pytorch_model.{ending}" for ending in ("safetensors", "bin", "fp16.safetensors")
)


@dataclasses.dataclass(frozen=True)
class StableDiffusionVAE:
    """Any `AutoencoderKL` of diffusers. Its scale and shift come from its own config.

    The weights load on first use. Call `encode` and `decode` outside `jax.jit`, which would make
    them constants.

    Attributes:
        source: A folder or hub name: of the autoencoder, or of a pipeline that has it in `vae/`.
    """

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

    def encode(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, height, width, channels = images.shape
        self.latent_shape((height, width, channels))
        return vae_network.encode(self._config, self._weights.beside(images), images)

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
        return vae_network.decode(self._config, self._weights.beside(x), x / scale + shift)

    def check(self) -> None:
        """Reads the config now, so that a wrong source is reported before any work."""
        _ = self._config

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder so that it can serve as the source."""
        config, weights = self._stored_files()
        (folder / config.name).write_bytes(config.read_bytes())
        # Always as safetensors, so that what is shared holds no pickle.
        tensors = {name: np.ascontiguousarray(x) for name, x in torch_file.read(weights).items()}
        (folder / _WEIGHT_FILES[0]).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))

    def _stored_files(self) -> list[pathlib.Path]:
        """Returns the config and the weight file, downloading them if need be."""
        folder, subfolder = self._place
        present = [name for name in _WEIGHT_FILES if (folder / subfolder / name).is_file()]
        for name in present or _WEIGHT_FILES:
            found = hub.locate(self.source, [subfolder + "config.json", subfolder + name])
            if (found / subfolder / name).is_file():
                return [found / subfolder / "config.json", found / subfolder / name]
        raise UserError(f"{self.source} has no weights. Copy {_WEIGHT_FILES[0]} into it.")

    def _stored_tensors(self) -> tuple[epath.PathLike, dict[str, np.ndarray]]:
        """Returns the weight file, and its tensors under diffusers' names."""
        _, path = self._stored_files()
        return path, torch_file.read(path)

    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        config = self._config
        mean, deviation = (np.array(x, "f4") for x in (config.latents_mean, config.latents_std))
        return mean + config.shift_factor, config.scaling_factor / deviation

    @functools.cached_property
    def _place(self) -> tuple[pathlib.Path, str]:
        folder = hub.locate(self.source, ["*config.json"])
        for subfolder in ("vae/", ""):
            if (folder / subfolder / "config.json").is_file():
                return folder, subfolder
        raise UserError(
            f"{self.source} has no config.json or vae/config.json. Give an autoencoder in the "
            f"diffusers layout, such as {_WELL_KNOWN[0]}."
        )

    @functools.cached_property
    def _config(self) -> Config:
        if self.source in _WELL_KNOWN and not pathlib.Path(self.source).exists():
            return _WELL_KNOWN_CONFIG
        folder, subfolder = self._place
        return _read_config(folder / subfolder / "config.json")

    @functools.cached_property
    def _weights(self) -> frozen.Weights:
        config, (path, stored) = self._config, self._stored_tensors()
        tensors = vae_network.arrange(stored)
        probe = np.zeros((1, config.reduction, config.reduction, config.in_channels), np.uint8)
        try:
            mean, _ = vae_network.encode.eval_shape(config, tensors, probe)
            vae_network.decode.eval_shape(config, tensors, mean)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "the sizes differ"
            raise UserError(
                f"{path} does not match its config.json: {cause}. Copy both from one model."
            ) from error
        return frozen.Weights(tensors)

    def __reduce__(self) -> tuple[object, ...]:
        # Data workers receive the description, not the loaded weights.
        return type(self), (self.source,)


def _read_config(path: pathlib.Path) -> Config:
    stored = files.read_json(path)
    kind = stored.get("_class_name") if isinstance(stored, dict) else None
    if kind not in ("AutoencoderKL", "FlaxAutoencoderKL"):
        raise UserError(
            f"{path} describes {kind or 'something else'}, not an AutoencoderKL. "
            f"Give a Stable Diffusion autoencoder, such as {_WELL_KNOWN[0]}."
        )
    blocks = {*stored.get("down_block_types", ()), *stored.get("up_block_types", ())}
    unusual = blocks - {*vae_network.PLAIN_BLOCKS, *vae_network.ATTENDING_BLOCKS}
    unusual |= {stored.get("act_fn", "silu")} - {"silu", "swish"}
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
