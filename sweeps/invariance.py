"""Plain against translation-invariant slots on 256 training scenes. For configs/isa.py."""

from collections.abc import Iterator


def sweep() -> Iterator[dict[str, object]]:
    for seed in range(3):
        for invariance in ("none", "translation"):
            yield {
                "model.network.attention.invariance": invariance,
                "seed": seed,
                "train_ds.limit": 256,
            }
