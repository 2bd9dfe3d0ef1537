"""The small DiT in the latents of a Stable Diffusion autoencoder. It needs colour images.

python kd_main.py --cfg=configs/latent.py --cfg.aux.data=~/photos
"""

from typing import Any

from diffuse import load_config


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.aux.update(image_size=128, codec="stabilityai/sd-vae-ft-ema")
    cfg.train_ds.update(codec=cfg.ref.aux.codec, channels=3, flip=True, cache=True)
    cfg.model.network.patch = 2
    return cfg
