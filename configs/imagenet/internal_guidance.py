"""SiT-XL/2 with Internal Guidance on ImageNet at 256 pixels.

Published FID (arXiv 2512.24176 and its code): 1.46 after 800 epochs, at internal guidance 1.4, and
classifier-free guidance 1.35 for t ≤ 0.7. This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("imagenet/base")
    cfg.num_train_steps = 800 * 1_281_167 // 256
    cfg.aux.update(learning_rate=1e-4, solver="euler_maruyama", sample_steps=250)
    cfg.aux.update(guidance=1.35, internal_guidance=1.4)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(size="XL", patch=2, auxiliary_after=8),
        process=diffusion.Process(diffusion.LinearPath(), diffusion.Velocity()),
        objective=diffusion.Denoising(
            times=diffusion.UniformTimes(), label_dropout=0.1, auxiliary_weight=0.5
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(last_step=0.04),
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.0, 0.7)),
            internal_guidance=diffusion.InternalGuidance(scale=aux.internal_guidance),
        ),
    )

    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(learning_rate=aux.learning_rate)
    )
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
