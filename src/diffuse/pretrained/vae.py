"""The Stable Diffusion autoencoder as a codec, read from a diffusers folder or hub name."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from etils import epath

from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.pretrained import diffusers_files, frozen, hub, pinning, vae_network
from diffuse.pretrained.vae_network import Config, Tensors
from diffuse.pretrained.weight_files import Paths
from diffuse.utils import files
from diffuse.utils.trees import Json

Reader = Callable[[Paths], dict[str, np.ndarray]]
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
_WELL_KNOWN_CONFIG = Config(block_out_channels=(128, 256, 512, 512), layers_per_block=2)


@dataclasses.dataclass(frozen=True)
class StableDiffusionVAE(pinning.Pinnable):
    """Any `AutoencoderKL` of diffusers. Its scale and shift come from its own config.

    The weights load on first use. Call `encode` and `decode` outside `jax.jit`, which would make
    them constants.

    Attributes:
        source: A folder or hub name: of the autoencoder, or of a pipeline that has it in `vae/`.
        scaling_factor: In place of its config's.
    """

    CLASS_NAME: ClassVar[str] = "AutoencoderKL"
    ROLE: ClassVar[str] = "autoencoder"

    source: str = _DEFAULT
    scaling_factor: float | None = dataclasses.field(default=None, kw_only=True)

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
        config = files.read_json(self.config_path)
        config |= {"scaling_factor": self.scaling_factor} if self.scaling_factor else {}
        files.write_json(folder / "config.json", config)
        diffusers_files.write(folder, self._stored_tensors())

    def encoder_hash(self) -> str:
        """Of all that makes stored latents. They outlive a change of the decoder or the scale."""
        config = self._config
        return pinning.digest(
            self.CLASS_NAME,
            self._digests[0],
            config.reduction,
            config.layers_per_block,
            config.norm_num_groups,
            config.mid_block_add_attention,
            config.use_quant_conv,
            _attending_levels(config.down_block_types),
        )

    def _hash(self) -> str:
        config = self._config
        return pinning.digest(
            self.encoder_hash(),
            self._digests[1],
            config.use_post_quant_conv,
            _attending_levels(config.up_block_types),
            [np.resize(x, config.latent_channels).tolist() for x in self._shift_and_scale()],
        )

    def _pin(self) -> Json:
        if self._is_well_known and not (self.revision or self.scaling_factor):
            return _WELL_KNOWN[self.source]
        return {"sha256": self._hash(), "revision": self._revision}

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
        return not shift.any() and np.allclose(scale, self._scaling_factor)

    def _encoded(self, tensors: Tensors, images: Any) -> tuple[jax.Array, jax.Array | None]:
        return vae_network.encode(self._config, tensors, images)

    def _decoded(self, tensors: Tensors, latents: jax.Array) -> jax.Array:
        return vae_network.decode(self._config, tensors, latents)

    def _stored_tensors(self) -> dict[str, np.ndarray]:
        """Returns the tensors under diffusers' names, if they are those that were pinned."""
        if self.sha256:
            self._check_hash(self._hash(), self.sha256, self.source)
        paths, read = self._files
        return read(paths)

    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        config = self._config
        mean, std = (np.array(x, "f4") for x in (config.latents_mean, config.latents_std))
        return mean + config.shift_factor, self._scaling_factor / std

    @property
    def _scaling_factor(self) -> float:
        return self.scaling_factor or self._config.scaling_factor

    @property
    def _digests(self) -> tuple[str, str]:
        paths, read = self._files
        return _digests(paths, read, pinning.stamp(paths))

    @property
    def _files(self) -> tuple[Paths, Reader]:
        paths = diffusers_files.locate(self.source, self._place[1], self._revision)
        return paths, diffusers_files.read

    @property
    def _revision(self) -> str:
        return hub.revision_of(self.source, self._place[0])

    @functools.cached_property
    def _place(self) -> tuple[pathlib.Path, str]:
        places = [f"{subfolder}config.json" for subfolder in ("vae/", "vqvae/", "")]
        if not (name := hub.find(self.source, places, self.revision)):
            raise UserError(
                f"{self.source} has no config.json or vae/config.json. Give an autoencoder in the "
                f"diffusers layout, such as {_DEFAULT}."
            )
        return hub.locate(self.source, [name], self.revision), name.removesuffix("config.json")

    @functools.cached_property
    def _config(self) -> Config:
        if self._is_well_known:
            return _WELL_KNOWN_CONFIG
        return read_config(self.config_path, self.CLASS_NAME)

    @functools.cached_property
    def _weights(self) -> frozen.Weights:
        config, tensors = self._config, vae_network.arrange(self._stored_tensors())
        probe = np.zeros((1, config.reduction, config.reduction, config.in_channels), np.uint8)
        try:
            mean, _ = jax.eval_shape(self._encoded, tensors, probe)
            jax.eval_shape(self._decoded, tensors, mean)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "the sizes differ"
            raise UserError(
                f"{self.source} does not match its config.json: {cause}. Copy both from one model."
            ) from error
        return frozen.Weights(tensors)


@functools.lru_cache(maxsize=8)
def _digests(paths: Paths, read: Reader, stamp: object) -> tuple[str, str]:
    """Of the encoder's tensors, and of the others. A process hashes the same files only once."""
    tensors = read(paths)
    encoder = {name for name in tensors if name.startswith(("encoder.", "quant_conv."))}
    first, second = ({n: tensors[n] for n in part} for part in (encoder, tensors.keys() - encoder))
    return frozen.digest(first), frozen.digest(second)


def _attending_levels(block_types: tuple[str, ...]) -> list[int]:
    return [level for level, kind in enumerate(block_types) if kind in vae_network.ATTENDING_BLOCKS]


def read_config(path: pathlib.Path, class_name: str) -> Config:
    stored = files.read_json(path)
    kind = stored.get("_class_name") if isinstance(stored, dict) else None
    if kind not in (class_name, f"Flax{class_name}"):
        raise UserError(
            f"{path} describes {kind or 'something else'}, not diffusers' {class_name}. "
            f"Give a Stable Diffusion autoencoder, such as {_DEFAULT}."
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
