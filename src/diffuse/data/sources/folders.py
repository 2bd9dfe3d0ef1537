"""Moved to `diffuse.data.storage`."""

from diffuse.data.storage import open_zip as open_zip
