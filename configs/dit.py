"""A small class-conditional DiT, trained by flow matching. It takes minutes on a laptop's CPU."""

from typing import Any

from kauldron import konfig

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks, training


def get_config() -> Any:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 2400

    # The usual knobs, as in --cfg.aux.data=~/photos. Channels and classes come from the data.
    cfg.aux = {
        "data": "fashion_mnist",
        "image_size": 28,
        "batch_size": 16,
        "learning_rate": 8e-3,
        "checkpoint_every": 800,
        "solver": "dpmpp_2m_sde",
        "sample_steps": 16,
        "guidance": 2.0,
        "features": "dinov2-small@56",
        "eval_samples": 1000,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data, image_size=aux.image_size, batch_size=aux.batch_size
    )

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=4,
            width=96,
            depth=3,
            heads=3,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.4), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=0.7),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
        pixel_margin=0.15,
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.9
        )
    }
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.1, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(features=aux.features, num_samples=aux.eval_samples, num_real=2000),
        "memorisation": training.Memorisation(),
    }
    return cfg
