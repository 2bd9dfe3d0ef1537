"""The DiT's shape. `model.py:width` is one axis, and `model.py:width,depth` their product."""

from collections.abc import Iterator
from typing import Any


def sweep_width() -> Iterator[dict[str, Any]]:
    for width in (48, 96):
        yield {"model.network.width": width}


def sweep_depth() -> Iterator[dict[str, Any]]:
    for depth in (2, 4):
        yield {"model.network.depth": depth}


def sweep() -> Iterator[dict[str, Any]]:
    """Wide and shallow against narrow and deep, at about the same cost."""
    yield {"model.network.width": 96, "model.network.depth": 2}
    yield {"model.network.width": 48, "model.network.depth": 6}
