"""Moved to `diffuse.data.storage`."""

from diffuse.data.storage import suffix as suffix
