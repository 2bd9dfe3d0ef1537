"""EDM with EDM2's learned loss weight and post-hoc averages, small. `edm.py:unet` uses a U-Net."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim


def get_config(network: str = "dit") -> Any:
    cfg = load_config("flow")
    if network not in ("dit", "unet"):
        raise ValueError("The network is dit or unet.")
    if network == "unet":
        cfg.num_train_steps = 300
        cfg.model.network = nn.UNet(
            width=16, multipliers=(1, 2, 4), blocks_per_level=1, attention_levels=(), dropout=0.0
        )
    cfg.aux.solver = "heun"
    cfg.aux.sample_steps = 9
    cfg.model.process = diffusion.Process(
        path=diffusion.EDMPath(),
        parameterization=diffusion.Preconditioned(data_deviation=0.5),
        clock=diffusion.LogNoiseClock(),
    )
    cfg.model.objective.times = diffusion.LogNormalNoise(mean=-0.4, deviation=1.2)
    cfg.model.objective.weight = diffusion.LearnedWeight()
    cfg.model.sampler.grid = diffusion.KarrasGrid(sigma_min=0.02)
    cfg.averages = {
        "ema": optim.PowerEMA(length=0.05, snapshots=True),
        "long": optim.PowerEMA(length=0.10, snapshots=True),
    }
    return cfg
