"""Moved."""

import sys

from diffuse.pretrained.features import inception
from diffuse.pretrained.features.inception import CONVENTIONS, WIDTH  # noqa: F401

sys.modules[__name__] = inception
