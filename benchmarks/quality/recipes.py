"""The config that time_to_quality.py trains: `recipes.py:ours`, or the baseline, `:flow`."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, nn, optim, tasks


def get_config(recipe: str = "ours") -> konfig.ConfigDict:
    if recipe not in ("ours", "flow"):
        raise ValueError("The recipe is ours or flow.")
    cfg = load_config("dit") if recipe == "ours" else _flow()
    cfg.aux.checkpoint_every = 2000
    cfg.evals = {}
    del cfg.aux["features"], cfg.aux["eval_samples"]
    return cfg


def _flow() -> konfig.ConfigDict:
    """Flow matching with AdamW. It has the default's pixel margin and sampling budget."""
    cfg = load_config("base")
    cfg.num_train_steps = 2400
    cfg.aux.learning_rate = 2e-3
    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, width=96, depth=4, heads=3),
        process=diffusion.Process(clock=diffusion.LinearClock(scale=1000.0)),
        objective=diffusion.Denoising(times=diffusion.UniformTimes()),
        sampler=diffusion.Sampler(steps=16),
        pixel_margin=0.15,
    )
    rate = optim.trapezoid(peak=cfg.ref.aux.learning_rate, steps=cfg.ref.num_train_steps)
    cfg.schedules = {"learning_rate": rate}
    cfg.optimizer = optax.adamw(cfg.ref.schedules["learning_rate"], b2=0.99, weight_decay=0.01)
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
