"""Finds the codec that a user names."""

import os

from diffuse.diffusion.codecs import Codec, Pixels
from diffuse.models import vae
from diffuse.models.description import FILENAME, read_record
from diffuse.models.rae import DecoderDescription, RepresentationAutoencoder
from diffuse.pretrained.vae import open_autoencoder, va_vae
from diffuse.utils import files


def open_codec(spec: str) -> Codec:
    """Takes `pixels`, a diffusers folder or hub name, a VA-VAE, or a trained VAE or RAE decoder."""
    if spec == "pixels":
        return Pixels()
    folder = files.absolute(spec)
    # The source is stored with models and shards, and must mean the same from any folder.
    source = os.fspath(folder) if folder.exists() else spec
    if folder.is_dir() and (folder / FILENAME).exists():
        if read_record(folder).get("task") == vae.TASK:
            return vae.open_vae(source)
        return RepresentationAutoencoder(source, DecoderDescription.read(folder).encoder)
    codec = va_vae.VAVAE(source) if va_vae.is_named_by(source) else open_autoencoder(source)
    _ = codec.config  # A wrong source is reported before any work.
    return codec
