"""Hashes the values that the user's code reads as it runs, which its files do not show."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from diffuse.runs import modules

# What Flax and `abc` add to a class.
_ADDED = ("_state", "_abc_impl", "_compact_name_scope_methods", "_parent_ref", "parent", "scope")


def digests(import_paths: Iterable[str]) -> dict[str, str]:
    """Returns a hash of each global that the named functions and classes reach, by its name."""
    hasher = _Hasher()
    for path in sorted(import_paths):
        if modules.is_users(path.partition(":")[0]):
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                hasher.note(path.replace(":", "."), pkgutil.resolve_name(path))
    return hasher.found


def changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Compares hashes exactly, and lists of numbers up to another machine's rounding."""

    def agree(old: Any, new: Any) -> bool:
        if isinstance(old, list):
            return len(old) == len(new) and np.allclose(old, new, rtol=1e-4, equal_nan=True)
        return old == new

    return [name for name in sorted(then.keys() & now.keys()) if not agree(then[name], now[name])]


class _Hasher:
    """Follows values through containers, functions and classes, and hashes each global."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self._open: set[int] = set()

    def note(self, name: str, value: object) -> None:
        name = name.removeprefix("__main__.")
        if name not in self.found:
            self.found[name] = ""
            self.found[name] = hashlib.sha256(self._text(value).encode()).hexdigest()[:16]

    def _text(self, value: Any) -> str:
        if isinstance(value, int | float | str | bytes | None):
            return repr(value)
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        parts = [self._text(part) for part in self._parts(value)]
        self._open.remove(id(value))
        return repr(sorted(parts) if isinstance(value, set | frozenset) else parts)

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, list | tuple | set | frozenset):
            return value
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return [value.fget]
        if inspect.isclass(value) and modules.is_users(value.__module__):
            members = {
                k: v for k, v in vars(value).items() if k[:2] != "__" or inspect.isfunction(v)
            }
            return value.__bases__, {k: v for k, v in members.items() if k not in _ADDED}
        if callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
            is_users = modules.is_users(function.__module__)
            return self._of_function(function) if is_users else [function.__qualname__]
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return array.shape, array.tolist() if array.dtype == object else _hashed(array)
        if modules.is_users(type(value).__module__) and hasattr(value, "__dict__"):
            return type(value), vars(value)
        # A library's object may hold anything, such as a generator's state. It shows what counts.
        return [value.__name__ if inspect.ismodule(value) else re.sub(r"0x\w+", "", repr(value))]

    def _of_function(self, function: FunctionType) -> list[object]:
        for name, attributes in modules.globals_in(function.__code__):
            self._note_global(function.__globals__, name, attributes)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        code = ast.unparse(modules.without_docstrings(modules.syntax_tree(function)))
        return [code, function.__defaults__, function.__kwdefaults__, cells]

    def _note_global(self, scope: dict[str, Any], name: str, attributes: list[str]) -> None:
        if name not in scope:
            return
        if inspect.ismodule(value := scope[name]):
            if attributes and modules.is_users(value.__name__):
                self._note_global(vars(value), attributes[0], attributes[1:])
        # A module's paths follow from where it lies, which may change between two starts.
        elif scope.get("__name__") == "__main__" or not isinstance(value, str | os.PathLike):
            self.note(f"{scope.get('__name__')}.{name}", value)


def _hashed(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
