"""Moved."""

from diffuse.pretrained.text.t5 import T5, Encoder, open_encoder, width_of  # noqa: F401
