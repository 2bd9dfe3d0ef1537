"""A small DiT with the DDT head: a narrow trunk conditions one wide block."""

from typing import Any

from diffuse import load_config


def get_config() -> Any:
    cfg = load_config("flow")
    cfg.model.network.update(width=64, depth=3, heads=2, head_depth=1, head_width=128, head_heads=4)
    return cfg
