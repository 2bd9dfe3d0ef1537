"""LightningDiT-XL/1 on ImageNet at 256 pixels.

Published FID (arXiv 2501.01423): 1.35 after 800 epochs at guidance 6.7, and 2.17 unguided. They
need the paper's 16×16×32 latents: set aux.codec to its VA-VAE,
hustvl/vavae-imagenet256-f16d32-dinov2. With the default autoencoder, Stable Diffusion's, use
`lightningdit.py:XL/2` and far less guidance. This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config(model: str = "XL/1") -> konfig.ConfigDict:
    size, _, patch = model.partition("/")
    cfg = load_config("imagenet/base")
    cfg.num_train_steps = 800 * 1_281_167 // 1024
    cfg.aux.update(batch_size=1024, learning_rate=2e-4)
    cfg.aux.update(solver="euler", sample_steps=250, guidance=6.7)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(size=size, patch=int(patch or 2), rms_norm=True, swiglu=True, rope=True),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(towards_data=True),
            # The paper's time runs from noise at 0 to data at 1.
            clock=diffusion.LinearClock(scale=-1.0, offset=1.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(), label_dropout=0.1, direction_weight=1.0
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=1 / 0.3),
            guidance=diffusion.Guidance(scale=aux.guidance, channels=3, interval=(0.0, 0.875)),
        ),
    )

    cfg.optimizer = optax.adam(learning_rate=aux.learning_rate, b2=0.95)
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
