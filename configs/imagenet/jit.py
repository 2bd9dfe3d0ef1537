"""JiT-B/16 on ImageNet's pixels, at 256 a side, with no autoencoder.

Published FID (arXiv 2511.13720): 3.66 after 600 epochs, and 4.37 after 200. The sampler is that of
the authors' example command, but for its last step, which is Heun's here and Euler's there. This
config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("imagenet/base")
    epoch = 1_281_167 // 1024
    cfg.num_train_steps = 600 * epoch
    cfg.aux.update(codec="pixels", batch_size=1024, learning_rate=2e-4)
    cfg.aux.update(solver="heun", sample_steps=50, guidance=2.9)
    aux = cfg.ref.aux
    cfg.train_ds.flip = True

    cfg.model = tasks.Generation(
        network=nn.DiT(
            size="B",
            patch=16,
            rms_norm=True,
            swiglu=True,
            rope=True,
            qk_norm=True,
            bottleneck=128,
            prefix_tokens=32,
            prefix_from=4,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(noise_scale=1.0),
            parameterization=diffusion.Data(),
            # The paper's time runs from noise at 0 to data at 1.
            clock=diffusion.LinearClock(scale=-1.0, offset=1.0),
            velocity_floor=0.05,
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=0.8, deviation=0.8),
            label_dropout=0.1,
            weight=diffusion.VelocityWeight(),
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            # The authors' interval leaves out 0.9, on which a step falls.
            guidance=diffusion.Guidance(scale=aux.guidance, interval=(0.0, 0.8999)),
        ),
    )

    cfg.schedules = {"learning_rate": optax.linear_schedule(0.0, aux.learning_rate, 5 * epoch)}
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {
        "ema": optim.EMA(decay=0.9999, warm_up=False),
        "short": optim.EMA(decay=0.9996, warm_up=False),
    }
    return cfg
