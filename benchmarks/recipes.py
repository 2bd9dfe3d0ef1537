"""The recipes that time_to_quality.py compares, as a config: `--cfg=benchmarks/recipes.py:flow`.

All are scored alike: unguided, with 16 network evaluations, against 1,000 held-out images. The
sweeps in this file are the ones that tuned the two baselines.
"""

from collections.abc import Iterator
from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks

RECIPES = {"paper": "The DiT paper's", "flow": "Flow matching, AdamW", "ours": "configs/dit.py"}
DISTANCE = "fd_dinov2_small_56"


def get_config(recipe: str = "ours") -> konfig.ConfigDict:
    if recipe not in RECIPES:
        raise ValueError(f"The recipe is one of {', '.join(RECIPES)}.")
    cfg = {"paper": _paper, "flow": _flow, "ours": lambda: load_config("dit")}[recipe]()
    cfg.aux.update(guidance=1.0, sample_steps=16, checkpoint_every=10**6, eval_samples=1000)
    cfg.train_ds.hold_out = 1000
    cfg.evals.fid.update(num_real=None, held_out=True, every=cfg.ref.aux.checkpoint_every)
    return cfg


def _flow() -> konfig.ConfigDict:
    cfg = _baseline(learning_rate=4e-3, solver="euler")
    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3),
        process=diffusion.Process(clock=diffusion.LinearClock(scale=1000.0)),
        objective=diffusion.Denoising(times=diffusion.UniformTimes()),
        sampler=_sampler(cfg, grid=diffusion.UniformGrid()),
    )
    steps = cfg.ref.num_train_steps
    cfg.schedules = {"learning_rate": optim.trapezoid(peak=cfg.ref.aux.learning_rate, steps=steps)}
    cfg.optimizer = optax.adamw(cfg.ref.schedules["learning_rate"], b2=0.99, weight_decay=0.01)
    return cfg


def _paper() -> konfig.ConfigDict:
    # The paper samples with 250 DDPM steps. Cut to 16, they leave much of their noise behind.
    cfg = _baseline(learning_rate=3.6e-3, solver="ddim")
    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3, learn_variance=True),
        process=diffusion.Process(
            path=diffusion.DiscretePath(),
            parameterization=diffusion.Noise(),
            clock=diffusion.LinearClock(scale=1000.0, offset=-1.0),
        ),
        objective=diffusion.Hybrid(),
        sampler=_sampler(cfg, grid=diffusion.RespacedGrid(), clip=True),
    )
    cfg.optimizer = optax.adamw(cfg.ref.aux.learning_rate, weight_decay=0.0)
    return cfg


def _baseline(**aux: float | str) -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 2400
    cfg.aux.update(aux)
    # Without its warm-up, the paper's average would still be mostly the first weights.
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=True)}
    return cfg


def _sampler(cfg: konfig.ConfigDict, **options: object) -> konfig.ConfigDict:
    aux = cfg.ref.aux
    guidance = diffusion.Guidance(scale=aux.guidance)
    return diffusion.Sampler(
        solver=aux.solver, steps=aux.sample_steps, guidance=guidance, **options
    )


def sweep_paper() -> Iterator[dict[str, Any]]:
    for rate in (4e-4, 1.2e-3, 3.6e-3, 1e-2):
        yield {"aux.learning_rate": rate}


def sweep_flow() -> Iterator[dict[str, Any]]:
    for rate in (1.5e-3, 4e-3, 1e-2):
        yield {"aux.learning_rate": rate}


def sweep_schedule() -> Iterator[dict[str, Any]]:
    for share in (0.0, 0.6, 1.0):
        yield {"schedules.learning_rate.cool_down": share}
