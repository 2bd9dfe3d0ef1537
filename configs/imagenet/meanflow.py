"""MeanFlow-B/4 on ImageNet at 256 pixels, sampled in one step.

Published FID (arXiv 2505.13447 and its code): 11.35 after 240 epochs, and 19.15 after 80. With
kappa=0, which is unguided, 48.16 and 61.09. This config has never been trained.
"""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion


def get_config() -> Any:
    cfg = load_config("imagenet/dit:B/4")
    cfg.num_train_steps = 240 * 1_281_167 // 256
    cfg.aux.update(solver="flow_map", sample_steps=1, guidance=1.0)
    cfg.model.network.update(learn_variance=False, few_step=True)
    cfg.model.process = diffusion.Process(diffusion.LinearPath(), diffusion.Velocity())
    cfg.model.objective = diffusion.MeanFlow(omega=1.0, kappa=0.5, label_dropout=0.1)
    cfg.model.sampler.grid = diffusion.UniformGrid()
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.aux.learning_rate, b2=0.95)
    return cfg
