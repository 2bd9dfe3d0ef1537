"""MiniT2I-B/16's pretraining on CC12M, at 512 pixels. This config has never been trained.

The data, the encoder, the loss, the optimiser and the sampler are those of PeppaKing8/minit2i-jax.
The network has its sizes, but is a DiT: it is modulated by the timestep and attends to a fixed
text, where theirs updates text and image jointly. Their GenEval of 0.873 is not a figure for it.
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 250_000
    cfg.log_metrics_every = 100

    cfg.aux = {
        "data": "data/cc12m/*.tar",
        "image_size": 512,
        "text_encoder": "google/flan-t5-large",
        "max_tokens": 256,
        "batch_size": 1024,
        "learning_rate": 4e-4,
        "checkpoint_every": 10_000,
        "solver": "euler",
        "sample_steps": 100,
        "guidance": 2.0,
        "features": "inception",
        "eval_samples": 30_000,
    }
    aux = cfg.ref.aux
    cfg.train_ds = training.Images(
        source=aux.data, image_size=aux.image_size, batch_size=aux.batch_size, hold_out=None
    )
    cfg.train_ds.resizing = "exact"

    cfg.model = tasks.Generation(
        network=nn.DiT(
            size="B",
            depth=17,
            patch=16,
            bottleneck=128,
            rms_norm=True,
            swiglu=True,
            rope=True,
            qk_norm=True,
            text_depth=2,
        ),
        conditions=(conditions.Text(encoder=aux.text_encoder, max_tokens=aux.max_tokens),),
        process=diffusion.Process(
            path=diffusion.LinearPath(noise_scale=2.0),
            parameterization=diffusion.Data(),
            clock=diffusion.LinearClock(scale=1000.0),
            velocity_floor=0.01,
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=0.8, deviation=0.8),
            weight=diffusion.VelocityWeight(),
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {"learning_rate": optax.linear_schedule(1e-6, aux.learning_rate, 5000)}
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {"ema": optim.EMA(decay=0.99995, warm_up=False)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every, num_samples=16),
        "fid": training.Scores(
            features=aux.features, num_samples=aux.eval_samples, num_real=aux.eval_samples
        ),
        "prompts": training.PromptScore(num_samples=1000),
    }
    return cfg
