"""A small class-conditional DiT, trained by flow matching. It takes minutes on a laptop's CPU."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 4000
    cfg.aux.update(batch_size=16, learning_rate=1e-2, checkpoint_every=1000)
    cfg.aux.update(solver="dpmpp_2m", sample_steps=16, guidance=2.5, internal_guidance=1.3)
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
            class_std=0.5,
            auxiliary_after=1,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.4),
            label_dropout=0.1,
            auxiliary_weight=0.03,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            # Guidance at higher noise levels makes every garment too bright.
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.0, 0.7)),
            internal_guidance=diffusion.InternalGuidance(scale=aux.internal_guidance),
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
