"""SiT, small. `sit.py:PATH,TARGET` chooses a path and a target, as in `sit.py:cosine,v`."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion

PATHS = {"linear": diffusion.LinearPath, "cosine": diffusion.CosinePath, "vp": diffusion.VPPath}
TARGETS = {
    "velocity": diffusion.Velocity,
    "noise": diffusion.Noise,
    "data": diffusion.Data,
    "v": diffusion.V,
}


def get_config(choice: str = "linear") -> Any:
    cfg = load_config("flow")
    path, _, target = choice.partition(",")
    if path not in PATHS or (target or "velocity") not in TARGETS:
        raise ValueError(f"Give a path from {list(PATHS)}, then a target from {list(TARGETS)}.")
    cfg.aux.time_shift = 1.0
    cfg.model.process = diffusion.Process(
        path=PATHS[path](), parameterization=TARGETS[target or "velocity"]()
    )
    cfg.model.objective.times = diffusion.UniformTimes(shift=cfg.ref.aux.time_shift)
    cfg.model.sampler.grid = diffusion.UniformGrid(shift=cfg.ref.aux.time_shift)
    if target == "noise":
        # A noise prediction says almost nothing of the image where sampling starts.
        cfg.aux.solver = "ddim"
        cfg.model.sampler.clip = True
    return cfg
