"""Volumes: a folder of NIfTI files, or (N, D, H, W, C) arrays. `volumes.py:masks` follows masks.

python kd_main.py --cfg=configs/volumes.py --cfg.aux.data=scans
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.arguments import network_and_conditions

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks, training


def get_config(argument: str = "") -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 2000
    cfg.aux.update(data="phantoms", image_size=None, features="pixels")
    cfg.aux.update(batch_size=4, learning_rate=0.006, checkpoint_every=1000, condition_dropout=0.1)
    is_paired = "paired" in argument or "masks" in argument
    cfg.aux.update(solver="dpmpp_2m", sample_steps=16, guidance=1.5 if is_paired else 1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(kind="volumes", hold_out=None)

    networks = {
        "dit": nn.DiT(
            patch=None,
            tokens=400,
            width=96,
            depth=3,
            heads=3,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
            class_std=0.5,
            input_skip=True,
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
        # Voxels repeat their neighbours, so anatomy is settled at high noise.
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.4, shift=5.0), label_dropout=0.1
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
    cfg.evals["samples"].num_samples = 12
    if is_paired:
        cfg.evals["fidelity"] = training.Fidelity()
    return cfg
