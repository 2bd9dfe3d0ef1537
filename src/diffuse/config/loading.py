"""`diffuse.load_config`."""

import contextvars
import inspect
import os
from collections.abc import Mapping
from typing import Any

from kauldron import konfig

from diffuse.config.overrides import apply_overrides
from diffuse.config.sources import Source
from diffuse.errors import UserError

# A config may build on another, which must not lend it its own run folder.
_IS_NESTED = contextvars.ContextVar("is_nested", default=False)


def load_config(spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Any:
    """Returns a config, not yet resolved. `konfig.resolve` turns it into a trainer.

    Args:
        spec: `FILE[:ARG]`, or the name of a shipped config.
        overrides: Values by path, such as `{"aux.batch_size": 8}`.
    """
    source = Source.find(os.fspath(spec), "configs")
    get_config = getattr(source.run(), "get_config", None)
    if not callable(get_config):
        raise UserError(f"{source.path} has no get_config(). Define one that returns the config.")
    arguments = () if source.argument is None else (source.argument,)
    if arguments and not inspect.signature(get_config).parameters:
        raise UserError(f"{source.path} takes no argument. Remove `:{source.argument}`.")
    outer = _IS_NESTED.set(True)
    try:
        with source.blamed():
            cfg = get_config(*arguments)
    finally:
        _IS_NESTED.reset(outer)
    if not isinstance(cfg, konfig.ConfigDict) or "__qualname__" not in cfg:
        raise UserError(
            f"get_config() in {source.path} returned {type(cfg).__name__}. Return a "
            "`training.Trainer()` that was imported under `konfig.imports(lazy=True)`."
        )
    if not _IS_NESTED.get():
        cfg.workdir = cfg.get("workdir") or default_workdir(source)
    apply_overrides(cfg, overrides or {})
    return cfg


def default_workdir(source: Source) -> str:
    argument = f"-{source.argument.replace('/', '_')}" if source.argument else ""
    return f"runs/{source.name}{argument}"
