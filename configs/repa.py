"""REPA, small: flow matching plus alignment with DINOv2, which it downloads."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 1100
    cfg.aux.update(learning_rate=6e-3, solver="euler", sample_steps=16, guidance=3.0)
    cfg.aux.update(teacher="dinov2-small@56")
    aux = cfg.ref.aux
    # The teacher costs several times more than the student, so it reads the data only once.
    cfg.train_ds.update(features=aux.teacher, cache=True)

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(),
        ),
        objective=diffusion.Aligned(
            objective=diffusion.Denoising(times=diffusion.LogitNormalTimes(), label_dropout=0.1),
            block=2,
            weight=0.5,
            projector_width=128,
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
