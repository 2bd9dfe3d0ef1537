"""The small DiT in the latents of a Stable Diffusion autoencoder. It needs colour images.

python kd_main.py --cfg=configs/latent.py --cfg.aux.data=~/photos
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 1200
    cfg.aux.update(learning_rate=6e-3, solver="euler", sample_steps=16, guidance=3.0)
    cfg.aux.update(image_size=128, codec="stabilityai/sd-vae-ft-ema")
    aux = cfg.ref.aux
    cfg.train_ds.update(codec=aux.codec, channels=3, flip=None, cache=True)

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=2, width=96, depth=4, heads=3),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(),
        ),
        objective=diffusion.Denoising(times=diffusion.LogitNormalTimes(), label_dropout=0.1),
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
