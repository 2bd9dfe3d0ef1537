"""Draws scenes, and the views and masks that configs/detcon.py trains on, to a PNG file."""

import sys

import jax
import numpy as np
from kauldron import konfig

import diffuse
from diffuse import data, pixels

cfg = diffuse.load_config("detcon")
batch = data.open_dataset(cfg.aux.data, image_size=cfg.aux.image_size).read(range(10))
rows = [batch["image"]]
for seed, view in enumerate(konfig.resolve(cfg.model.views)):
    images, masks = view(jax.random.key(seed), batch["image"], batch["mask"], rows[0].shape[1:3])
    rows += [pixels.to_bytes(2 * images - 1), np.uint8(85 * masks)[..., None].repeat(3, axis=-1)]
picture = pixels.grid(np.concatenate(rows), columns=10)
pixels.write_png(sys.argv[1], picture.repeat(2, axis=0).repeat(2, axis=1))
