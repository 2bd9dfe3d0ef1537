"""Moved."""

from diffuse.pretrained.hub import fetch  # noqa: F401
from diffuse.pretrained.pinning import digest_file

sha256 = digest_file
