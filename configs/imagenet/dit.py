"""DiT-XL/2 on ImageNet at 256 pixels. `dit.py:B/4` gives any other size and patch.

Published FID (arXiv 2212.09748): 2.27 after 7M steps at guidance 1.5. Unguided after 400k steps,
19.5 for XL/2 and 68.4 for B/4. This config has never been trained.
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
    cfg.aux.update(learning_rate=1e-4, solver="ddpm", sample_steps=250, guidance=1.5)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(size=size, patch=int(patch or 2), learn_variance=True),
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
            guidance=diffusion.Guidance(scale=aux.guidance, channels=3),
        ),
    )

    cfg.optimizer = optax.adam(learning_rate=aux.learning_rate)
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
