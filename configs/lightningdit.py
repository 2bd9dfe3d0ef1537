"""LightningDiT, small: RMSNorm, SwiGLU, 2-D RoPE, QK-norm, and a loss on the direction."""

from typing import Any

from diffuse import load_config


def get_config() -> Any:
    cfg = load_config("dit")
    cfg.num_train_steps = 1100
    cfg.model.network.update(rms_norm=True, swiglu=True, rope=True, qk_norm=True)
    cfg.model.objective.direction_weight = 1.0
    return cfg
