"""Moved to `diffuse.data.decoding`."""

from diffuse.data.decoding import decode_mask as read  # noqa: F401
from diffuse.data.transforms import crop_masks as centre_crop  # noqa: F401
