"""The DiT's shape. `model.py:width` is one axis, and `model.py:width,depth` their product."""

from collections.abc import Iterator


def sweep_width() -> Iterator[dict[str, object]]:
    for width in (48, 96):
        yield {"model.network.width": width}


def sweep_depth() -> Iterator[dict[str, object]]:
    for depth in (2, 4):
        yield {"model.network.depth": depth}


def sweep() -> Iterator[dict[str, object]]:
    """Wide and shallow against narrow and deep, at about the same cost."""
    yield {"model.network.width": 96, "model.network.depth": 2}
    yield {"model.network.width": 48, "model.network.depth": 6}
