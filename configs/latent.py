"""The recipe for colour photos of 128 pixels: a DiT in the latents of Stable Diffusion.

python kd_main.py --cfg=configs/latent.py --cfg.aux.data=~/photos
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 13_000
    cfg.aux.update(learning_rate=4e-3, checkpoint_every=3250)
    cfg.aux.update(solver="dpmpp_2m", sample_steps=16, guidance=2.6, internal_guidance=1.3)
    cfg.aux.update(image_size=128, codec="stabilityai/sd-vae-ft-ema")
    aux = cfg.ref.aux
    cfg.train_ds.update(codec=aux.codec, channels=3, flip=None, cache=True)

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=2,
            width=192,
            depth=8,
            heads=4,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
            class_std=0.5,
            auxiliary_after=konfig.ref_fn(lambda n: min(n or 2, 2), cfg.ref.model.network.depth),
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=0.3, deviation=1.0),
            label_dropout=0.1,
            auxiliary_weight=0.03,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
            internal_guidance=diffusion.InternalGuidance(scale=aux.internal_guidance),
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
    cfg.evals["samples"].num_samples = 20  # Decoding one costs as much as three updates.
    return cfg
