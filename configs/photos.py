"""The quick recipe for colour photos: a larger DiT than the default's, for half an hour of a CPU.

python kd_main.py --cfg=configs/photos.py --cfg.aux.data=~/photos
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.sizes import unless_floats

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 7000
    cfg.aux.image_size = unless_floats(32, cfg)
    cfg.aux.update(batch_size=32, learning_rate=6e-3, checkpoint_every=1750)
    cfg.aux.update(solver="dpmpp_2m", sample_steps=16, guidance=2.6, internal_guidance=1.3)
    cfg.train_ds.flip = None  # On, unless captions or floats rule it out.
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=4,
            width=128,
            depth=6,
            heads=4,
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
            times=diffusion.LogitNormalTimes(mean=0.2, deviation=1.3),
            label_dropout=0.1,
            auxiliary_weight=0.03,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            # Guidance saturates colours at higher noise levels, and smooths textures at lower.
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.3, 0.75)),
            internal_guidance=diffusion.InternalGuidance(
                scale=aux.internal_guidance, interval=(0.2, 1.0)
            ),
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
    return cfg
