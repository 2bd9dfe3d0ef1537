"""MeanFlow, small: one network evaluation (1 NFE) a sample, with guidance learned in training."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 700
    cfg.aux.update(learning_rate=6e-3, solver="flow_map", sample_steps=1, guidance=1.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3, few_step=True),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(),
        ),
        objective=diffusion.MeanFlow(
            times=diffusion.LogitNormalTimes(mean=0.4, deviation=1.2),
            instant_share=0.5,
            omega=1.0,
            kappa=0.3,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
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
