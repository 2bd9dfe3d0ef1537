"""Names Python objects as a config does, and compares configs however they are spelled."""

import dataclasses
import functools
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kauldron import konfig

from diffuse.config.fields import CONSTANT, CONSTRUCTOR
from diffuse.utils.trees import Json

ABSENT = "(not set)"
PACKAGES = ("conditions", "diffusion", "kinds", "nn", "optim", "tasks", "training")
"""Those of diffuse that offer the building blocks of a config."""
_FLAX_FIELDS = ("parent", "name")


class Change(NamedTuple):
    path: str
    old: object
    new: object

    def __str__(self) -> str:
        return f"{self.path}: {self.old!r} then, {self.new!r} now"


def as_json(cfg: konfig.ConfigDict) -> Json:
    """Returns a config with every reference replaced by its value."""
    return json.loads(cfg.to_json())


def differences(old: Json, new: Json) -> list[Change]:
    """Lists the fields that differ. For objects of two classes, it names only the classes."""
    before, after = dict(_leaves(filled(old))), dict(_leaves(filled(new)))
    changes = (Change(p, before.get(p, ABSENT), after.get(p, ABSENT)) for p in before | after)
    found, suffix = [change for change in changes if change.old != change.new], f".{CONSTRUCTOR}"
    replaced = [c.path.removesuffix(suffix) for c in found if c.path.endswith(suffix)]
    renamed = (change._replace(path=change.path.removesuffix(suffix)) for change in found)
    return [change for change in renamed if not within(change.path.rpartition(".")[0], replaced)]


def within(path: str, prefixes: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def as_config(value: Any) -> Any:
    """Names a function, class or dataclass by its import path. It leaves other values alone."""
    if isinstance(value, konfig.ConfigDict | dict):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(as_config, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and _has_path(type(value)):
        names = [name for name in signature(type(value)) if name[0] != "_"]
        changed = {name: getattr(value, name) for name in names if name not in _FLAX_FIELDS}
        fields = {k: as_config(v) for k, v in changed.items() if not _is_kauldrons(v)}
        return {CONSTRUCTOR: _path_of(type(value)), **fields}
    if (inspect.isfunction(value) or inspect.isclass(value)) and _has_path(value):
        return {CONSTANT: _path_of(value)}
    return value


def filled(node: Any) -> Any:
    """Returns a config's JSON with each class's public path, and all its arguments by name.

    Two configs that build the same objects then agree, whichever defaults they spell out.
    """
    if isinstance(node, list | tuple):
        return [filled(item) for item in node]
    if not isinstance(node, dict):
        return node
    kind = CONSTRUCTOR if CONSTRUCTOR in node else CONSTANT
    found = _known(node.get(kind, ""))
    if found is not None and _has_path(found):
        node = node | {kind: _path_of(found)}
    if found is not None and kind == CONSTRUCTOR:
        parameters = signature(found)
        names = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        by_place = {str(place): name for place, name in enumerate(names)}
        node = _defaults(parameters) | {by_place.get(key, key): v for key, v in node.items()}
    return {key: filled(value) for key, value in node.items()}


@functools.cache
def signature(constructor: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Returns a constructor's parameters, or none if it has no signature."""
    try:
        # Kauldron's classes have a `__new__` that takes anything.
        is_class = dataclasses.is_dataclass(constructor)
        found = inspect.signature(constructor.__init__ if is_class else constructor)  # type: ignore[misc]
    except (TypeError, ValueError):
        return {}
    return dict(list(found.parameters.items())[is_class:])


def _leaves(node: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield path, node
        return
    for key, value in node.items():
        if key != "__id__":
            yield from _leaves(value, f"{path}.{key}" if path else key)


def _defaults(parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    given = {name: p.default for name, p in parameters.items() if name not in _FLAX_FIELDS}
    named = {k: as_config(v) for k, v in given.items() if k[0] != "_" and not _is_kauldrons(v)}
    return {
        name: value
        for name, value in named.items()
        if given[name] is not inspect.Parameter.empty
        and isinstance(value, int | float | str | tuple | dict | None)
    }


def _known(path: str) -> Any:
    """A stored config may be anyone's, so it imports nothing new but diffuse's own modules."""
    module = path.partition(":")[0] if ":" in path else path.rpartition(".")[0]
    if "__" not in path.removeprefix("__main__:") and (
        module in sys.modules or module.startswith("diffuse.")
    ):
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError):
            pass
    return None


def _is_kauldrons(value: object) -> bool:
    """Such as a reference to the trainer, which Kauldron fills in."""
    return type(value).__module__.startswith("kauldron.")


def _has_path(value: object) -> bool:
    """A lambda has none, and neither has what a function defines."""
    return "<" not in getattr(value, "__qualname__", "<")


def _path_of(value: Any) -> str:
    """One of diffuse's goes by the package that offers it, which stays when its module moves."""
    packages = [f"diffuse.{name}" for name in PACKAGES if value.__module__.startswith("diffuse.")]
    offering = (
        p for p in packages if value.__qualname__ in getattr(sys.modules.get(p), "__all__", ())
    )
    return f"{next(offering, value.__module__)}:{value.__qualname__}"
