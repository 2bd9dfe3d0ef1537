"""SiT, small. `sit.py:PATH,TARGET` chooses a path and a target, as in `sit.py:cosine,v`."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks

PATHS = {"linear": diffusion.LinearPath, "cosine": diffusion.CosinePath, "vp": diffusion.VPPath}
TARGETS = {
    "velocity": diffusion.Velocity,
    "noise": diffusion.Noise,
    "data": diffusion.Data,
    "v": diffusion.V,
}


def get_config(choice: str = "linear") -> konfig.ConfigDict:
    path, _, target = choice.partition(",")
    if path not in PATHS or (target or "velocity") not in TARGETS:
        raise ValueError(f"Give a path from {list(PATHS)}, then a target from {list(TARGETS)}.")
    # A noise prediction says almost nothing of the image where sampling starts, so it is clipped.
    is_noise = target == "noise"

    cfg = load_config("base")
    cfg.num_train_steps = 1200
    cfg.aux.update(learning_rate=6e-3, time_shift=1.0)
    cfg.aux.update(solver="ddim" if is_noise else "euler", sample_steps=16, guidance=3.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3),
        process=diffusion.Process(
            path=PATHS[path](), parameterization=TARGETS[target or "velocity"]()
        ),
        objective=diffusion.Denoising(
            times=diffusion.UniformTimes(shift=aux.time_shift), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=aux.time_shift),
            guidance=diffusion.Guidance(scale=aux.guidance),
            clip=is_noise,
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
