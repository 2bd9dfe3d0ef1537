"""Moved to `diffuse.data.readers.npy`."""

from diffuse.data.readers.npy import StoredArray as StoredArray
