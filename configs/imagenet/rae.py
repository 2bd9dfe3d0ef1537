"""RAE's XL model with its wide head, on ImageNet at 256 pixels. It needs a decoder first.

Published FID (arXiv 2510.11690), with equal numbers of each class: 2.16 after 80 epochs, 1.51 at
the end, and 1.13 with autoguidance at 1.42. They need the authors' decoder, imported, as
aux.decoder: imagenet/rae_decoder lacks the paper's LPIPS and GAN losses. This config has never
been trained.
"""

import math

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks, training
    from diffuse.models import rae

EPOCH = 1_281_167 // 1024


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 800 * EPOCH

    cfg.aux = {
        "data": "data/imagenet",
        "image_size": 256,
        "batch_size": 1024,
        "learning_rate": 2e-4,
        "checkpoint_every": 5000,
        "solver": "euler",
        "sample_steps": 50,
        "guidance": 1.0,
        "features": "inception",
        "eval_samples": 50_000,
        "decoder": "runs/imagenet/rae_decoder",
        "encoder": "dinov2-with-registers-base@224",
        # More values in a latent need more noise to hide the same signal.
        "time_shift": math.sqrt(16 * 16 * 768 / 4096),
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        codec=rae.RepresentationAutoencoder(source=aux.decoder, encoder=aux.encoder),
        flip=True,
    )

    cfg.model = tasks.Generation(
        network=nn.DiT(
            size="XL",
            patch=1,
            head_depth=2,
            head_width=2048,
            head_heads=16,
            rms_norm=True,
            swiglu=True,
            rope=True,
            condition_silu=True,
            fourier_time=True,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(), parameterization=diffusion.Velocity()
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(shift=aux.time_shift), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=aux.time_shift),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optax.linear_schedule(
            init_value=aux.learning_rate,
            end_value=aux.learning_rate / 10,
            transition_begin=40 * EPOCH,
            transition_steps=760 * EPOCH,
        )
    }
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95),
    )
    cfg.averages = {"ema": optim.EMA(decay=0.9995)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(features=aux.features, num_samples=aux.eval_samples),
    }
    return cfg
