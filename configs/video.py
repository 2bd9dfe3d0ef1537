"""Video: (N, T, H, W, C) arrays, or with `aux.length` clips of a folder of videos or GIFs.

python kd_main.py --cfg=video --cfg.aux.data=films --cfg.aux.length=8 --cfg.aux.image_size=32
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.arguments import network_and_conditions

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks, training


def get_config(argument: str = "") -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 4000
    cfg.aux.update(data="bouncing_shapes", image_size=None, length=None, features="pixels")
    cfg.aux.update(batch_size=16, learning_rate=0.005, checkpoint_every=2000, condition_dropout=0.1)
    cfg.aux.update(solver="dpmpp_2m_sde", sample_steps=64, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(kind="video", length=aux.length, hold_out=None)

    networks = {
        "dit": nn.DiT(
            patch=(1, 16, 16),
            width=128,
            depth=4,
            heads=4,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
            class_std=0.5,
        ),
        "unet": nn.UNet(
            width=16, multipliers=(1, 2, 4), blocks_per_level=1, attention_levels=(), dropout=0.0
        ),
    }
    cfg.model = tasks.Generation(
        **network_and_conditions(argument, networks, aux.condition_dropout),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Data(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        # Frames repeat each other, so motion is settled at high noise.
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=0.7, shift=3.0), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=3.0),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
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
    cfg.evals["samples"].num_samples = 16
    if "paired" in argument or "masks" in argument:
        cfg.evals["fidelity"] = training.Fidelity()
    return cfg
