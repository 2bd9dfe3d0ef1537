"""Improved MeanFlow's B/2 on ImageNet at 256 pixels, sampled in one step.

Published FID (arXiv 2512.02012 and its code): 3.39 after 640 epochs. The loss, the sizes, the
optimiser and the sampler are the authors'. Their network takes its conditions as tokens, and takes
no timestep. This one is a DiT, modulated by them all, so it has more weights, and that figure is
not one for it. This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("imagenet/base")
    epoch = 1_281_167 // 1024
    cfg.num_train_steps = 640 * epoch
    cfg.aux.update(codec="stabilityai/sd-vae-ft-mse", batch_size=1024, learning_rate=1e-4)
    cfg.aux.update(solver="flow_map", sample_steps=1, guidance=8.0)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(
            size="B",
            patch=2,
            rms_norm=True,
            swiglu=True,
            rope=True,
            qk_norm=True,
            inner_bias=False,
            few_step=True,
            guidance_input=True,
            auxiliary_after=4,
            auxiliary_depth=8,
        ),
        process=diffusion.Process(diffusion.LinearPath(), diffusion.Velocity()),
        objective=diffusion.ImprovedMeanFlow(
            times=diffusion.LogitNormalTimes(mean=-0.4),
            label_dropout=0.1,
            instant_share=0.5,
            largest_guidance=8.0,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.4, 0.65)),
        ),
    )

    cfg.schedules = {"learning_rate": optax.linear_schedule(0.0, aux.learning_rate, 10 * epoch)}
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=False)}
    return cfg
