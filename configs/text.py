"""An image from its caption. By default it trains on generated shapes.

python kd_main.py --cfg=configs/text.py --cfg.aux.data=FOLDER  # It has NAME.txt beside each image.
diffuse sample runs/text --prompt="a red circle in the top left" --out=grid.png
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.sizes import unless_floats

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 6000
    cfg.aux.data, cfg.aux.image_size = "captioned_shapes", unless_floats(32, cfg)
    cfg.aux.update(text_encoder="google/flan-t5-small", max_tokens=32, condition_dropout=0.1)
    cfg.aux.update(batch_size=16, learning_rate=6e-3, checkpoint_every=2000)
    cfg.aux.update(solver="ddpm", sample_steps=16, guidance=2.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(hold_out=None)

    text = conditions.Text(
        encoder=aux.text_encoder, max_tokens=aux.max_tokens, dropout=aux.condition_dropout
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
            text_depth=1,
        ),
        conditions=(text,),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=0.6, deviation=1.2), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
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
    cfg.evals["samples"] = training.Samples(every=aux.checkpoint_every, num_samples=24)
    cfg.evals["prompts"] = training.PromptScore(num_samples=64)
    return cfg
