"""DiT-XL/2 on ImageNet at 256 pixels. `dit.py:B/4` gives any other size and patch.

Published FID (arXiv 2212.09748): 2.27 after 7M steps at guidance 1.5. Unguided after 400k steps,
19.5 for XL/2 and 68.4 for B/4. This config has never been trained.
"""

from typing import Any

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks, training


def get_config(model: str = "XL/2") -> Any:
    size, _, patch = model.partition("/")
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 7_000_000
    cfg.log_metrics_every = 100

    cfg.aux = {
        "data": "data/imagenet",
        "image_size": 256,
        "codec": "stabilityai/sd-vae-ft-ema",
        "batch_size": 256,
        "learning_rate": 1e-4,
        "checkpoint_every": 10_000,
        "solver": "ddpm",
        "sample_steps": 250,
        "guidance": 1.5,
        "features": "inception",
        "eval_samples": 50_000,
        # Published figures compare with ADM's VIRTUAL_imagenet256_labeled.npz. Give its path.
        "reference": None,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        codec=aux.codec,
        flip=True,
    )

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

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(
            features=aux.features, num_samples=aux.eval_samples, real=aux.reference, labels="random"
        ),
    }
    return cfg
