"""Lets a config give a default size that float data is not resized to."""

from typing import Any

from kauldron import konfig


def unless_floats(size: int, cfg: konfig.ConfigDict) -> Any:
    """Returns a reference for `aux.image_size`. Resampling would change a field's statistics."""
    return konfig.ref_fn(lambda data: size if _is_8_bit(data) else None, cfg.ref.train_ds)


def _is_8_bit(data: konfig.ConfigDict) -> bool:
    return data.get("kind", "images") == "images" and not data.get("floats")
