"""LightningDiT's autoencoder, VA-VAE (arXiv 2501.01423), read from the files of its authors.

It is Stable Diffusion's with a fifth level that attends, under the names of the LDM code.
"""

import dataclasses
import functools
import pathlib
import re

import numpy as np
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import hub, torch_file
from diffuse.pretrained.frozen_weights import DIFFUSERS_FILE, Files
from diffuse.pretrained.vae import Reader, StableDiffusionVAE
from diffuse.pretrained.vae.autoencoder_kl import ATTENDING_BLOCKS, PLAIN_BLOCKS, Config
from diffuse.utils import files
from diffuse.utils.trees import Json

RELEASED = "hustvl/vavae-imagenet256-f16d32-dinov2"
STATISTICS = "latents_stats.pt"
# Knowing it lets a config be checked, and latents be sampled, offline.
_RELEASED_CONFIG = Config(
    block_out_channels=(128, 128, 256, 256, 512),
    layers_per_block=2,
    latent_channels=32,
    down_block_types=(PLAIN_BLOCKS[0],) * 4 + (ATTENDING_BLOCKS[0],),
    up_block_types=(ATTENDING_BLOCKS[1],) + (PLAIN_BLOCKS[1],) * 4,
)
_RENAMINGS = (
    (r"\.down\.", ".down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.proj_out\.", ".to_out.0."),
)
_Numbers = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class VAVAE(StableDiffusionVAE):
    """Any KL autoencoder of the LDM code, with latents standardised by channel.

    Attributes:
        source: The checkpoint's file, or a folder or hub name that holds it.
        mean, std: Of each channel. By default, those in the `latents_stats.pt` beside it.
    """

    source: str = RELEASED
    mean: _Numbers = ()
    std: _Numbers = ()

    @functools.cached_property
    def config(self) -> Config:
        if self._is_copy:
            return super().config
        if self.source == RELEASED and not pathlib.Path(self.source).exists():
            return _RELEASED_CONFIG
        path = self._checkpoint
        try:
            return _config_of(_renamed(Files.of(path)))
        except KeyError as error:
            raise UserError(f"{path} lacks the layer of {error}. Download it again.") from error

    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = np.array(self._statistics, np.float32)
        return mean, 1 / std

    def _config_of_copy(self) -> Json:
        mean, std = self._statistics
        config = dataclasses.replace(
            self.config, scaling_factor=1.0, shift_factor=0.0, latents_mean=mean, latents_std=std
        )
        return dataclasses.asdict(config) | {"out_channels": config.in_channels}

    def _files(self) -> tuple[Files, Reader]:
        return super()._files() if self._is_copy else (Files.of(self._checkpoint), _renamed)

    def _revision(self) -> str:
        return "" if files.absolute(self.source).exists() else self._checkpoint.parent.name

    @property
    def _is_copy(self) -> bool:
        """Whether `copy_to` wrote the source."""
        return (files.absolute(self.source) / DIFFUSERS_FILE).exists()

    @functools.cached_property
    def _checkpoint(self) -> pathlib.Path:
        if (path := pathlib.Path(self.source).expanduser()).is_file():
            return path
        folder = hub.locate(self.source, ["*vae*.pt", STATISTICS], self.revision)
        found = [
            p for p in folder.iterdir() if p.suffix in (".pt", ".ckpt") and p.name != STATISTICS
        ]
        if len(found) != 1:
            raise UserError(
                f"{self.source} holds {len(found)} checkpoints. Give the path of the "
                "autoencoder's file."
            )
        return found[0]

    @functools.cached_property
    def _statistics(self) -> tuple[_Numbers, _Numbers]:
        if self.mean:
            mean, std = self.mean, self.std
        elif self._is_copy:
            mean, std = self.config.latents_mean, self.config.latents_std
        elif (beside := self._checkpoint.parent / STATISTICS).exists():
            mean, std = read_statistics(beside)
        else:
            raise UserError(
                f"VA-VAE's latents are standardised, and there is no {beside}. Copy it there from "
                f"{RELEASED}, or from the data that the model was trained on."
            )
        if not len(mean) == len(std) == self.config.latent_channels:
            raise UserError(
                f"The statistics are for {len(mean)} channels, and {self.source} has "
                f"{self.config.latent_channels}. Use those of this autoencoder."
            )
        return mean, std


def is_named_by(spec: str) -> bool:
    """Whether a user's `--codec` means this class: diffusers' autoencoders are never one file."""
    path = pathlib.Path(spec).expanduser()
    return spec == RELEASED or path.is_file() or (path / STATISTICS).exists()


def read_statistics(path: epath.PathLike) -> tuple[_Numbers, _Numbers]:
    """Returns each channel's mean and std, from a file such as `latents_stats.pt`."""
    stored = torch_file.read(path)
    mean, std = (np.asarray(stored.get(key, np.nan), np.float32).ravel() for key in ("mean", "std"))
    if not (mean.shape == std.shape and np.isfinite([mean, std]).all() and (std > 0).all()):
        raise UserError(
            f"{path} must hold a `mean` and a positive `std` for each channel, as LightningDiT's "
            f"{STATISTICS} does."
        )
    return tuple(mean.tolist()), tuple(std.tolist())


def _renamed(weights: Files) -> dict[str, np.ndarray]:
    """Gives the tensors diffusers' names, and leaves out the discriminator and the teacher."""
    (path,) = weights.paths
    stored = torch_file.read(path)
    stored = stored.get("state_dict") or stored.get("model") or stored
    stored = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
    if "decoder_pred.weight" in stored:
        raise UserError(
            f"{path} is RAE's decoder. Run `diffuse import FILE OUT --format=rae_decoder "
            "--statistics=stat.pt` on it, and give OUT as the codec."
        )
    if "encoder.mid.block_1.conv1.weight" not in stored or "quantize.embedding.weight" in stored:
        raise UserError(
            f"{path} is a file, but not a KL autoencoder of the LDM code, such as VA-VAE. For an "
            "autoencoder of diffusers, give the folder that holds it."
        )
    levels = sum(name.endswith(".downsample.conv.weight") for name in stored) + 1
    tensors = {}
    for name, tensor in stored.items():
        if not re.match(r"(encoder|decoder|quant_conv|post_quant_conv)\.", name):
            continue
        # LDM numbers the decoder's levels from the pixels, and diffusers from the latents.
        name = re.sub(r"\.up\.(\d+)", lambda at: f".up_blocks.{levels - 1 - int(at[1])}", name)
        for old, new in _RENAMINGS:
            name = re.sub(old, new, name)
        tensors[name] = tensor.reshape(tensor.shape[:2]) if ".to_" in name else tensor
    return tensors


def _config_of(tensors: dict[str, np.ndarray]) -> Config:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in tensors)

    def block_types(half: str, side: int) -> tuple[str, ...]:
        attends = (f"{half}.{level}.attentions.0.to_q.weight" in tensors for level in levels)
        return tuple(ATTENDING_BLOCKS[side] if each else PLAIN_BLOCKS[side] for each in attends)

    levels = range(count(r"encoder\.down_blocks\.\d+\.resnets\.0\.conv1\.weight"))
    return Config(
        block_out_channels=tuple(
            len(tensors[f"encoder.down_blocks.{level}.resnets.0.conv1.bias"]) for level in levels
        ),
        layers_per_block=count(r"encoder\.down_blocks\.0\.resnets\.\d+\.conv1\.weight"),
        in_channels=tensors["encoder.conv_in.weight"].shape[1],
        latent_channels=tensors["post_quant_conv.weight"].shape[1],
        down_block_types=block_types("encoder.down_blocks", 0),
        up_block_types=block_types("decoder.up_blocks", 1),
    )
