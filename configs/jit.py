"""JiT, small: it predicts the image, from 16 large patches that pass through a bottleneck."""

import numpy as np
from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def _quarter(image_size: int | tuple[int, int] | None) -> int:
    if image_size is None:
        return 4
    return max(int(np.gcd.reduce(np.atleast_1d(image_size))) // 4, 1)


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 1900
    cfg.aux.update(learning_rate=6e-3, solver="euler", sample_steps=16, guidance=3.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=konfig.ref_fn(_quarter, aux.image_size),
            width=96,
            depth=4,
            heads=3,
            rms_norm=True,
            swiglu=True,
            rope=True,
            qk_norm=True,
            bottleneck=32,
            prefix_tokens=4,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Data(),
            clock=diffusion.LinearClock(),
            velocity_floor=0.05,
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(), label_dropout=0.1, weight=diffusion.VelocityWeight()
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )
    cfg.model.network.prefix_from = cfg.ref.model.network.depth // 3

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
