"""REPA, small: flow matching plus alignment with DINOv2, which it downloads."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.num_train_steps = 1100
    cfg.aux.teacher = "dinov2-small@56"
    cfg.train_ds.features = cfg.ref.aux.teacher
    # The teacher costs several times more than the student, so it reads the data only once.
    cfg.train_ds.cache = True
    cfg.model.objective = diffusion.Aligned(
        objective=cfg.model.objective, block=2, weight=0.5, projector_width=128
    )
    return cfg
