"""Checks the jaxtyping annotations on every call that a test makes in its own process.

jaxtyping's import hook calls `checked`. It cannot call `typeguard.typechecked`, which compiles a
function again from its source, and so checks nothing on the wrappers that jaxtyping makes.
"""

import functools
import inspect
import types
import typing

import jaxtyping
import numpy as np
import typeguard

_EVERY_ITEM = typeguard.CollectionCheckStrategy.ALL_ITEMS
MODULES = ["diffuse.diffusion", "diffuse.nn", "diffuse.projects"]
MODULES += ["diffuse.scores.frechet", "diffuse.scores.manifolds"]


def install():
    # The hook keeps bytecode apart for all that its modules import, and would compile these again.
    import flax.linen  # noqa: F401
    import scipy.special  # noqa: F401

    jaxtyping.install_import_hook(MODULES, f"{__name__}.checked")


def checked(function):
    """Checks only arrays, so that other bad input still reaches the package's own messages."""
    hints = {name: _for_typeguard(hint) for name, hint in function.__annotations__.items()}
    hints = {name: hint for name, hint in hints.items() if hint is not typing.Any}
    if not hints:
        return function
    signature = inspect.signature(function)

    def check(*arguments, **keywords):
        result = function(*arguments, **keywords)
        values = signature.bind(*arguments, **keywords).arguments | {"return": result}
        for name, value in values.items():
            if name in hints:
                typeguard.check_type(value, hints[name], collection_check_strategy=_EVERY_ITEM)
        return result

    return check


class _AnyLibrary(type):
    """An annotation's dtype and shape. JAX takes NumPy's arrays and Python's numbers as its own."""

    def __instancecheck__(cls, value):
        value = np.asarray(value, float) if isinstance(value, int | float) else value
        return isinstance(value, cls.annotation)


@functools.cache
def _for_typeguard(hint):
    """Keeps the arrays of an annotation, and returns `Any` if it has none."""
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        annotation = hint.dtype[typing.Any, hint.dim_str]
        return _AnyLibrary(hint.__name__, (), {"annotation": annotation})
    if isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields"):
        return _for_typeguard(tuple[*hint.__annotations__.values()])
    origin, given = typing.get_origin(hint), typing.get_args(hint)
    if origin not in (tuple, list, dict, typing.Union, types.UnionType):
        return typing.Any
    parts = [part if part in (..., types.NoneType) else _for_typeguard(part) for part in given]
    if all(part in (..., types.NoneType, typing.Any) for part in parts):
        return typing.Any
    return origin[*parts] if origin in (tuple, list, dict) else typing.Union[*parts]
