"""Lets a package offer names whose modules are slow to import, or lie in a higher layer."""

import importlib
from collections.abc import Callable, Mapping


def attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """Returns a module's `__getattr__`. `homes` gives each name's module below `diffuse`."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"diffuse.{homes[name]}"), name)

    return find
