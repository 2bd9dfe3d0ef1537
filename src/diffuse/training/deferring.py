"""Imports Kauldron without the libraries that it names and that training never calls.

While Kauldron loads, each of those is a stand-in, which imports the real module on first use. No
library is altered, and any later `import` gets the real one.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

# With each module, the functions that others import from it by name.
_UNUSED_BY_TRAINING = {
    "tensorflow": (),  # It loads Keras, which loads scikit-learn, pandas and Matplotlib.
    "tensorflow_datasets": (),
    "pandas": (),
    "mediapy": (),  # It loads IPython and Matplotlib.
    # These use TensorFlow or pandas while they are imported.
    "tensorboard.plugins.hparams.api": (),
    "kauldron.summaries": (),
    "kauldron.utils.pd_utils": (),
    "kauldron.inspect.plotting": ("plot_schedules",),
}


class _StandIn(ModuleType):
    def __init__(self, name: str, functions: Sequence[str]) -> None:
        super().__init__(name)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None)
        self.__file__ = None  # `inspect` asks every module for it.
        for function in functions:
            setattr(self, function, functools.partial(self._call, function))
        if functions:
            self.__path__ = []  # `from module import function` asks for it.

    def __getattr__(self, name: str) -> Any:
        self._step_aside()
        return getattr(importlib.import_module(self.__name__), name)

    def _call(self, function: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__getattr__(function)(*arguments, **keywords)

    def _step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def deferred(modules: Mapping[str, Sequence[str]]) -> Iterator[None]:
    """Code that imports one of `modules` in this block loads it only when it uses it."""
    stand_ins = [_StandIn(name, functions) for name, functions in modules.items()]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            stand_in._step_aside()


def import_kauldron() -> None:
    with deferred(_UNUSED_BY_TRAINING):
        importlib.import_module("kauldron.train")
