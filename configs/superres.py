"""Super-resolution: an image from itself, `aux.factor` times smaller."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 2000
    cfg.aux.update(factor=4, noise=0.0)
    cfg.aux.update(batch_size=16, learning_rate=6e-3, checkpoint_every=1000, condition_dropout=0.1)
    cfg.aux.update(solver="dpmpp_2m_sde", sample_steps=16, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(hold_out=None)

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
        conditions=(
            conditions.LowResolution(
                factor=aux.factor, noise=aux.noise, dropout=aux.condition_dropout
            ),
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        # Only faint detail is unknown, and it is decided at low noise.
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=-1.2, deviation=1.3), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=0.3),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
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
    cfg.evals["fidelity"] = training.Fidelity(every=aux.checkpoint_every)
    return cfg
