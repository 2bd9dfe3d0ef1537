"""SiT-XL/2 with REPA on ImageNet at 256 pixels.

Published FID (arXiv 2410.06940): 1.42 after 4M steps, at guidance 1.8 for t ≤ 0.7. This config
has never been trained.
"""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion


def get_config(model: str = "XL/2") -> Any:
    cfg = load_config(f"imagenet/sit:{model}")
    cfg.num_train_steps = 4_000_000
    cfg.aux.update(guidance=1.8, teacher="dinov2-base")
    cfg.train_ds.update(features=cfg.ref.aux.teacher, flip=False)
    cfg.model.process = diffusion.Process(diffusion.LinearPath(), diffusion.Velocity())
    cfg.model.objective = diffusion.Aligned(objective=cfg.model.objective, block=8, weight=0.5)
    cfg.model.sampler.guidance = diffusion.Guidance(scale=cfg.ref.aux.guidance, interval=(0.0, 0.7))
    cfg.optimizer = optax.chain(optax.clip_by_global_norm(1.0), cfg.optimizer)
    return cfg
