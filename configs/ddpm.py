"""The original DiT's method, small: noise prediction, learned variance and the hybrid loss."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.aux.solver = "ddpm"
    cfg.aux.sample_steps = 32
    cfg.model.network.learn_variance = True
    cfg.model.process = diffusion.Process(
        path=diffusion.DiscretePath(),
        parameterization=diffusion.Noise(),
        clock=diffusion.LinearClock(scale=1000.0, offset=-1.0),
    )
    cfg.model.objective = diffusion.Hybrid(label_dropout=0.1)
    cfg.model.sampler.grid = diffusion.RespacedGrid()
    # Near pure noise, the predicted image magnifies a briefly trained network's errors 150 times.
    cfg.model.sampler.clip = True
    return cfg
