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

    from diffuse import diffusion, nn, optim, training

RECIPES = {"paper": "The DiT paper's", "flow": "Flow matching, AdamW", "ours": "configs/dit.py"}
DISTANCE = "fd_dinov2_small_56"


def get_config(recipe: str = "ours") -> Any:
    if recipe not in RECIPES:
        raise ValueError(f"The recipe is one of {', '.join(RECIPES)}.")
    cfg = load_config("dit")
    cfg.aux.update(guidance=1.0, sample_steps=16, checkpoint_every=10**6)
    cfg.train_ds.hold_out = 1000
    every = cfg.ref.aux.checkpoint_every
    cfg.evals = {
        "samples": training.Samples(every=every),
        "fid": training.Scores(
            features="dinov2-small@56", num_samples=1000, held_out=True, every=every
        ),
        "memorisation": training.Memorisation(),
    }
    if recipe != "ours":
        _make_plain_flow(cfg)
    if recipe == "paper":
        _make_ddpm(cfg)
    return cfg


def _make_plain_flow(cfg: Any) -> None:
    cfg.aux.update(batch_size=32, learning_rate=4e-3, solver="euler")
    cfg.model.network = nn.DiT(patch=4, width=96, depth=4, heads=3)
    cfg.model.pixel_margin = 0.0
    cfg.model.process = diffusion.Process(clock=diffusion.LinearClock(scale=1000.0))
    cfg.model.objective = diffusion.Denoising(times=diffusion.UniformTimes())
    cfg.model.sampler.grid = diffusion.UniformGrid()
    cfg.schedules["learning_rate"] = optim.trapezoid(
        peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=0.03, cool_down=0.6
    )
    cfg.optimizer = optax.adamw(cfg.ref.schedules["learning_rate"], b2=0.99, weight_decay=0.01)
    # Without its warm-up, the paper's average would still be mostly the first weights.
    cfg.averages = {"ema": optim.EMA(decay=0.9999, warm_up=True)}


def _make_ddpm(cfg: Any) -> None:
    # The paper samples with 250 DDPM steps. Cut to 16, they leave much of their noise behind.
    cfg.aux.update(learning_rate=3.6e-3, solver="ddim")
    cfg.model.network.learn_variance = True
    cfg.model.process = diffusion.Process(
        path=diffusion.DiscretePath(),
        parameterization=diffusion.Noise(),
        clock=diffusion.LinearClock(scale=1000.0, offset=-1.0),
    )
    cfg.model.objective = diffusion.Hybrid()
    cfg.model.sampler.grid = diffusion.RespacedGrid()
    cfg.model.sampler.clip = True
    cfg.schedules = {}
    cfg.optimizer = optax.adamw(cfg.ref.aux.learning_rate, weight_decay=0.0)


def sweep_paper() -> Iterator[dict[str, Any]]:
    for rate in (4e-4, 1.2e-3, 3.6e-3, 1e-2):
        yield {"aux.learning_rate": rate}


def sweep_flow() -> Iterator[dict[str, Any]]:
    for rate in (1.5e-3, 4e-3, 1e-2):
        yield {"aux.learning_rate": rate}


def sweep_schedule() -> Iterator[dict[str, Any]]:
    for share in (0.0, 0.6, 1.0):
        yield {"schedules.learning_rate.cool_down": share}
