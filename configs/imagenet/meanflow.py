"""MeanFlow-B/4 on ImageNet at 256 pixels, sampled in one step.

Published FID (arXiv 2505.13447 and its code): 11.35 after 240 epochs, and 19.15 after 80. With
kappa=0, which is unguided, 48.16 and 61.09. This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("imagenet/base")
    cfg.num_train_steps = 240 * 1_281_167 // 256
    cfg.aux.update(learning_rate=1e-4, solver="flow_map", sample_steps=1, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(size="B", patch=4, few_step=True),
        process=diffusion.Process(diffusion.LinearPath(), diffusion.Velocity()),
        objective=diffusion.MeanFlow(omega=1.0, kappa=0.5, label_dropout=0.1),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance, channels=3),
        ),
    )

    cfg.optimizer = optax.adam(learning_rate=aux.learning_rate, b2=0.95)
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
