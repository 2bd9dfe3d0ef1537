"""The default recipe of release 7ca1773, for its runs and sweeps."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 2400
    cfg.aux.update(batch_size=16, learning_rate=8e-3, checkpoint_every=800)
    cfg.aux.update(solver="dpmpp_2m_sde", sample_steps=16, guidance=2.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=4,
            width=96,
            depth=3,
            heads=3,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.4), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=0.7),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
        pixel_margin=0.15,
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.9
        )
    }
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.1, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
