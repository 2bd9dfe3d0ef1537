"""Finds the codec that a user names."""

import os

from diffuse import files
from diffuse.diffusion.codecs import Codec, Pixels
from diffuse.models.description import FILENAME
from diffuse.models.rae import DecoderDescription, RepresentationAutoencoder
from diffuse.pretrained.vq import autoencoder_at


def open_codec(spec: str) -> Codec:
    """Takes `pixels`, a diffusers folder or hub name, or the folder of a trained RAE decoder."""
    if spec == "pixels":
        return Pixels()
    folder = files.absolute(spec)
    # The source is stored with models and shards, and must mean the same from any folder.
    source = os.fspath(folder) if folder.exists() else spec
    if (folder / FILENAME).exists():
        return RepresentationAutoencoder(source, DecoderDescription.read(folder).encoder)
    codec = autoencoder_at(source)
    codec.check()
    return codec
