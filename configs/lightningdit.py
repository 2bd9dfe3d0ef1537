"""LightningDiT, small: RMSNorm, SwiGLU, 2-D RoPE and QK-norm.

The paper's loss on the direction along channels (`model.objective.direction_weight`) is left off,
since a grey pixel has no direction.
"""

from typing import Any

from diffuse import load_config


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.num_train_steps = 1100
    cfg.model.network.update(rms_norm=True, swiglu=True, rope=True, qk_norm=True)
    return cfg
