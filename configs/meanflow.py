"""MeanFlow, small: one network evaluation a sample, with guidance learned in training."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.num_train_steps = 700
    cfg.aux.solver = "flow_map"
    cfg.aux.sample_steps = 1
    cfg.aux.guidance = 1.0
    cfg.model.network.few_step = True
    cfg.model.objective = diffusion.MeanFlow(
        times=diffusion.LogitNormalTimes(mean=0.4, deviation=1.2),
        instant_share=0.5,
        omega=1.0,
        kappa=0.3,
    )
    return cfg
