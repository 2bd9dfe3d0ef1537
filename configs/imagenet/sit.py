"""SiT-XL/2 on ImageNet at 256 pixels. `sit.py:B/2` gives any other size and patch.

Published FID (arXiv 2401.08740): 2.06 after 7M steps, with guidance. The sampler here is the
official code's SDE; that it and guidance 1.5 are the settings of that figure is not confirmed.
This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config(model: str = "XL/2") -> konfig.ConfigDict:
    size, _, patch = model.partition("/")
    cfg = load_config("imagenet/base")
    cfg.num_train_steps = 7_000_000
    cfg.aux.update(learning_rate=1e-4, solver="euler_maruyama", sample_steps=250, guidance=1.5)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(size=size, patch=int(patch or 2)),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(towards_data=True),
            # The paper's time runs from noise at 0 to data at 1.
            clock=diffusion.LinearClock(scale=-1.0, offset=1.0),
        ),
        objective=diffusion.Denoising(times=diffusion.UniformTimes(), label_dropout=0.1),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(last_step=0.04),
            guidance=diffusion.Guidance(scale=aux.guidance, channels=3),
        ),
    )

    cfg.optimizer = optax.adam(learning_rate=aux.learning_rate)
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
