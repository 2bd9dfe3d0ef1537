"""LightningDiT-XL/1 on ImageNet at 256 pixels.

Published FID (arXiv 2501.01423): 1.35 after 800 epochs at guidance 6.7, and 2.17 unguided. They
need the paper's 16×16×32 VA-VAE latents, standardised by channel. Give that autoencoder in the
diffusers layout as aux.codec, with `latents_mean` and `latents_std` in its config. With the
default autoencoder, Stable Diffusion's, use `lightningdit.py:XL/2` and far less guidance.
This config has never been trained.
"""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion


def get_config(model: str = "XL/1") -> Any:
    cfg = load_config(f"imagenet/dit:{model}")
    cfg.num_train_steps = 800 * 1_281_167 // 1024
    cfg.aux.update(batch_size=1024, learning_rate=2e-4, solver="euler", guidance=6.7)
    cfg.model.network.update(learn_variance=False, rms_norm=True, swiglu=True, rope=True)
    cfg.model.process = diffusion.Process(
        path=diffusion.LinearPath(),
        parameterization=diffusion.Velocity(towards_data=True),
        clock=diffusion.LinearClock(scale=-1.0, offset=1.0),
    )
    cfg.model.objective = diffusion.Denoising(
        times=diffusion.LogitNormalTimes(), label_dropout=0.1, direction_weight=1.0
    )
    cfg.model.sampler.grid = diffusion.UniformGrid(shift=1 / 0.3)
    cfg.model.sampler.guidance.interval = (0.0, 0.875)
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.aux.learning_rate, b2=0.95)
    return cfg
