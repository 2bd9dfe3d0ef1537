"""Flow matching on a DiT of the usual proportions. The other small methods start from it."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim


def get_config() -> Any:
    cfg = load_config("dit")
    cfg.num_train_steps = 1200
    cfg.aux.update(batch_size=32, learning_rate=6e-3, checkpoint_every=300)
    cfg.aux.update(solver="euler", guidance=3.0)
    cfg.model.network = nn.DiT(patch=4, width=96, depth=4, heads=3)
    cfg.model.pixel_margin = 0.0
    cfg.model.sampler.grid = diffusion.UniformGrid()
    cfg.model.process.clock = diffusion.LinearClock()
    cfg.model.objective.times = diffusion.LogitNormalTimes()
    cfg.schedules["learning_rate"].cool_down = 0.6
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    return cfg
