"""A small DiT with a wide head, in the space of DINOv2's tokens. Train rae_decoder.py first."""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks, training
    from diffuse.models import rae


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 1200

    cfg.aux = {
        "data": "fashion_mnist",
        "image_size": 28,
        "batch_size": 32,
        "learning_rate": 2e-3,
        "checkpoint_every": 400,
        "solver": "euler",
        "sample_steps": 16,
        "guidance": 2.0,
        "features": "dinov2-small@56",
        "eval_samples": 1000,
        "decoder": "runs/rae_decoder",
        "encoder": "dinov2-small@28",
        "time_shift": 3.0,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        codec=rae.RepresentationAutoencoder(source=aux.decoder, encoder=aux.encoder),
        cache=True,
    )

    cfg.model = tasks.Generation(
        # The head must be at least as wide as a token, 384, to carry the noise to its output.
        network=nn.DiT(
            patch=1,
            width=128,
            depth=2,
            heads=4,
            head_depth=1,
            head_width=400,
            head_heads=4,
            mlp_ratio=2.0,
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
        "learning_rate": optim.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(features=aux.features, num_samples=aux.eval_samples, num_real=2000),
    }
    return cfg
