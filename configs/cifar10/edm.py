"""EDM's class-conditional DDPM++ on CIFAR-10.

Published FID (arXiv 2206.00364): 1.79 conditional, 1.97 unconditional. The paper's augmentation
resamples with wavelets, and this one bilinearly. This config has never been trained.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 200_000_000 // 512
    cfg.aux.update(data="tfds:cifar10", image_size=32, batch_size=512, learning_rate=1e-3)
    cfg.aux.update(solver="heun", sample_steps=18, guidance=1.0)
    cfg.aux.update(checkpoint_every=5000, features="inception", eval_samples=50_000)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.UNet(augmentation_input=True),
        process=diffusion.Process(
            path=diffusion.EDMPath(),
            parameterization=diffusion.Preconditioned(data_deviation=0.5),
            clock=diffusion.LogNoiseClock(),
        ),
        objective=diffusion.Augmented(
            objective=diffusion.Denoising(
                times=diffusion.LogNormalNoise(mean=-1.2, deviation=1.2), label_dropout=0.0
            ),
            probability=0.12,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.KarrasGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.inverse_root(peak=aux.learning_rate, warm_up_steps=10_000_000 // 512)
    }
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.HalfLifeEMA(steps=500_000 / 512)}
    cfg.evals.fid.update(num_real=None, labels="random")
    return cfg
