"""SiT-XL/2 on ImageNet at 256 pixels. `sit.py:B/2` gives any other size and patch.

Published FID (arXiv 2401.08740): 2.06 after 7M steps, with guidance. The sampler here is the
official code's SDE; that it and guidance 1.5 are the settings of that figure is not confirmed.
This config has never been trained.
"""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion


def get_config(model: str = "XL/2") -> Any:
    cfg = load_config(f"imagenet/dit:{model}")
    cfg.aux.solver = "euler_maruyama"
    cfg.model.network.learn_variance = False
    # SiT's time runs from noise at 0 to data at 1.
    cfg.model.process = diffusion.Process(
        path=diffusion.LinearPath(),
        parameterization=diffusion.Velocity(towards_data=True),
        clock=diffusion.LinearClock(scale=-1.0, offset=1.0),
    )
    cfg.model.objective = diffusion.Denoising(times=diffusion.UniformTimes(), label_dropout=0.1)
    cfg.model.sampler.grid = diffusion.UniformGrid(last_step=0.04)
    return cfg
