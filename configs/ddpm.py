"""The original DiT's method, small: noise prediction, learned variance and the hybrid loss."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 1200
    cfg.aux.update(learning_rate=6e-3, solver="ddpm", sample_steps=32, guidance=3.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3, learn_variance=True),
        process=diffusion.Process(
            path=diffusion.DiscretePath(),
            parameterization=diffusion.Noise(),
            clock=diffusion.LinearClock(scale=1000.0, offset=-1.0),
        ),
        objective=diffusion.Hybrid(label_dropout=0.1),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.RespacedGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
            # Near pure noise, the predicted image magnifies a small network's errors 150 times.
            clip=True,
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
