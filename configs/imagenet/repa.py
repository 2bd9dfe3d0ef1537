"""SiT-XL/2 with REPA on ImageNet at 256 pixels.

Published FID (arXiv 2410.06940): 1.42 after 4M steps, at guidance 1.8 for t ≤ 0.7. This config
has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config(model: str = "XL/2") -> konfig.ConfigDict:
    size, _, patch = model.partition("/")
    cfg = load_config("imagenet/base")
    cfg.num_train_steps = 4_000_000
    cfg.aux.update(learning_rate=1e-4, teacher="dinov2-base")
    cfg.aux.update(solver="euler_maruyama", sample_steps=250, guidance=1.8)
    aux = cfg.ref.aux
    cfg.train_ds.features = aux.teacher

    cfg.model = tasks.Generation(
        network=nn.DiT(size=size, patch=int(patch or 2)),
        process=diffusion.Process(diffusion.LinearPath(), diffusion.Velocity()),
        objective=diffusion.Aligned(
            objective=diffusion.Denoising(times=diffusion.UniformTimes(), label_dropout=0.1),
            block=8,
            weight=0.5,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(last_step=0.04),
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.0, 0.7)),
        ),
    )

    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(learning_rate=aux.learning_rate)
    )
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
