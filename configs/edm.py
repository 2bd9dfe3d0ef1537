"""EDM with EDM2's learned loss weight and post-hoc EMA, small. `edm.py:unet` uses a U-Net."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config(network: str = "dit") -> konfig.ConfigDict:
    networks = {
        "dit": nn.DiT(patch=4, width=96, depth=4, heads=3),
        "unet": nn.UNet(
            width=16, multipliers=(1, 2, 4), blocks_per_level=1, attention_levels=(), dropout=0.0
        ),
    }
    if network not in networks:
        raise ValueError("The network is dit or unet.")
    cfg = load_config("base")
    cfg.num_train_steps = 1200 if network == "dit" else 300
    cfg.aux.update(learning_rate=6e-3, solver="heun", sample_steps=9, guidance=3.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=networks[network],
        process=diffusion.Process(
            path=diffusion.EDMPath(),
            parameterization=diffusion.Preconditioned(data_deviation=0.5),
            clock=diffusion.LogNoiseClock(),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogNormalNoise(mean=-0.4, deviation=1.2),
            label_dropout=0.1,
            weight=diffusion.LearnedWeight(),
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.KarrasGrid(sigma_min=0.02),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {
        "ema": optim.PowerEMA(length=0.05, snapshots=True),
        "long": optim.PowerEMA(length=0.10, snapshots=True),
    }
    return cfg
